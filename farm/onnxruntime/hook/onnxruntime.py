"""What `import onnxruntime` finds under `farm onnxruntime`, in a Python that may lack Kernel Farm."""

import importlib
import sys

if __name__ == "onnxruntime":
    try:
        sys.modules[__name__] = importlib.import_module("farm.onnxruntime")
    except ModuleNotFoundError as error:
        # Not an ImportError, which many programs would take for a missing ONNX Runtime, or hide.
        sys.exit(
            f"error: farm onnxruntime: the command's Python, {sys.executable}, lacks Kernel Farm: {error}\n"
            f"  hint: in a clone of Kernel Farm, run {sys.executable} -m pip install ."
        )
