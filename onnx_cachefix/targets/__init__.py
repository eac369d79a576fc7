"""The targets: for each runtime, its passes, its convention, its lowerings and its packager."""
