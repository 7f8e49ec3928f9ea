"""Takes exported PyTorch modules through torch-mlir, to kvq ops among linalg on tensors."""

from kvq.torch_mlir.importing import import_program, import_programs
from kvq.torch_mlir.signature import tensors_of

__all__ = ["import_program", "import_programs", "tensors_of"]
