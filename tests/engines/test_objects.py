import pickle

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedpeel.transport.engines.objects import as_arrays, as_tree
from fedpeel.trees import copied, leaves, pack, unpack

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.half, torch.bfloat16, torch.double]
TENSORS = st.builds(
    lambda shape, dtype: (
        (9 * torch.rand(shape)).to(dtype).permute(*range(len(shape))[::-1] or [()])
    ),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(DTYPES),
)
KEYS = st.text("ab._", min_size=1, max_size=3)
TREES = st.dictionaries(KEYS, TENSORS | st.dictionaries(KEYS, TENSORS, max_size=3), max_size=4)


@given(TREES)
def test_every_way_of_sending_gives_the_same_tensors_in_the_same_order(tree):
    expected = dict(leaves(unpack(pack(tree))))
    for found in (copied(tree), as_tree(pickle.loads(pickle.dumps(as_arrays(copied(tree)))))):
        assert [path for path, _ in leaves(found)] == list(expected)
        torch.testing.assert_close(dict(leaves(found)), expected, rtol=0, atol=0)
        assert all(each.is_contiguous() and each.data_ptr() % 64 == 0 for _, each in leaves(found))


def test_the_stores_memory_is_used_as_it_is_unless_a_copy_is_asked_for():
    weight = torch.ones(100)
    arrays = as_arrays({"weight": weight})
    arrays[0][-1].flags.writeable = False
    assert np.shares_memory(as_tree(arrays)["weight"].numpy(), weight.numpy())
    assert not np.shares_memory(as_tree(arrays, copy=True)["weight"].numpy(), weight.numpy())
