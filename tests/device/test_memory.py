import numpy as np
import pytest
import torch

from tfbridge.columns.memory import BFLOAT16
from tfbridge.device.pinned import PinnedMemory


class Unpinned(PinnedMemory):
    """Pinning needs a GPU, but finding an array's place in its block does not."""

    def _allocate(self, size):
        self.block = torch.arange(size).to(torch.uint8)
        return self.block


@pytest.mark.parametrize(
    ("stored", "delivered"),
    [(np.uint8, torch.uint8), (np.int64, torch.int64), (BFLOAT16, torch.bfloat16)],
)
@pytest.mark.parametrize("part", [np.s_[:], np.s_[1:], np.s_[:, 1], np.s_[1, 1, ...]])
def test_a_pinned_arrays_tensor_is_a_view_of_torchs_own_storage(stored, delivered, part):
    memory = Unpinned(torch.device("cpu"))
    for array in memory.empties(3, (4, 2), stored):
        tensor = memory.tensor(array[part])
        assert (tensor.dtype, tensor.shape) == (delivered, array[part].shape)
        assert tensor.untyped_storage().data_ptr() == memory.block.data_ptr()
        assert (
            tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()
            == array[part].tobytes()
        )
