"""Write each Op in a runtime's operators. A lowering knows the Ops and the call, and nothing about exporters."""
