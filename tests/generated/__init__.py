"""Random decoders, each as an export and as a numpy reference, and the law that holds for all of them.

    python -m generated --seed 1 --count 1000    # from tests/; prints each failure as a `Case(...)`
    python -m generated --replay 'Case(...)'     # one of those again; --shrink drops what the failure does not need

`cases` describes a decoder and `strategies` draws one. `exports` and `spellings` write its graph, and `reference`
computes it without them. `calling` runs files in plain onnxruntime, and `law` judges the tool by its public API.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
