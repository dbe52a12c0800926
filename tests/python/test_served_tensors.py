import copy
import gc
import weakref

import numpy as np
import pytest
import torch

from tugline import ConfigError, DistModelDataBuf, DistModelDataType, DistModelTensor


@pytest.mark.parametrize(
    ("dtype", "number"), [("float16", 0), ("float32", 1), ("int64", 2), ("int32", 3), ("int8", 4)]
)
@pytest.mark.parametrize("copies", [True, False])
def test_an_array_keeps_its_type_and_values(dtype, number, copies):
    array = np.arange(6).astype(dtype).reshape(2, 3)
    tensor = DistModelTensor(array, "x", [[0, 2]], copy=copies)
    assert (tensor.name, tensor.shape, tensor.lod) == ("x", [2, 3], [[0, 2]])
    assert tensor.dtype == DistModelDataType[dtype.upper()] == number
    assert tensor.data.length() == array.nbytes
    assert tensor.data.tolist(dtype) == list(range(6))
    array[0, 0] = 9
    assert tensor.as_ndarray().dtype == array.dtype
    assert tensor.as_ndarray().tolist() == [[0 if copies else 9, 1, 2], [3, 4, 5]]


def test_a_borrowed_array_lives_as_long_as_its_tensor():
    array = np.ones(3, np.float32)
    tensor, alive = DistModelTensor(array, copy=False), weakref.ref(array)
    del array
    gc.collect()
    assert alive() is not None
    del tensor
    assert alive() is None


def test_any_layout_is_copied_and_only_a_plain_one_is_borrowed():
    values = np.arange(6, dtype=np.int32).reshape(2, 3)
    for array in (values.T, values[:, ::-1], values.astype(">i4")):
        assert DistModelTensor(array).as_ndarray().tolist() == array.tolist()
        with pytest.raises(ConfigError, match="row-major"):
            DistModelTensor(array, copy=False)
    assert DistModelTensor(np.array(3, np.int8)).as_ndarray().shape == ()
    assert DistModelTensor(values[:0]).as_ndarray().shape == (0, 3)


def test_nothing_is_cast():
    with pytest.raises(ConfigError, match=r"is float64, and must be one of .*float32"):
        DistModelTensor(np.zeros(2))
    with pytest.raises(ConfigError, match="not a list"):
        DistModelTensor([1, 2])
    narrow = torch.tensor([1.5, 3e38], dtype=torch.bfloat16)
    assert DistModelTensor(narrow).dtype == DistModelDataType.BFLOAT16
    assert DistModelTensor(narrow).as_ndarray().tolist() == narrow.tolist()


def test_a_buffer_has_the_length_of_what_it_was_last_given():
    assert DistModelDataBuf(8).tolist("int64") == [0]
    buffer = DistModelDataBuf([1, 2.5, 3])
    assert buffer.tolist("float32") == [1, 2.5, 3]
    buffer.reset(np.array([1065353216], np.int32))
    assert (buffer.length(), buffer.tolist("float32")) == (4, [1.0])
    with pytest.raises(ConfigError, match="4 bytes are not a whole number of int64s"):
        buffer.tolist("int64")
    with pytest.raises(ConfigError, match="dtype must be one of"):
        buffer.tolist("double")


def test_a_borrowed_buffer_writes_through_and_cannot_grow():
    array = np.zeros(2, np.float32)
    borrowed, owned = DistModelTensor(array, copy=False).data, DistModelDataBuf(array)
    shallow, deep = copy.copy(borrowed), copy.copy(owned)
    borrowed.reset([7.0])
    owned.reset([7.0])
    assert (array.tolist(), borrowed.length()) == ([7, 0], 4)
    assert (shallow.tolist("float32"), deep.tolist("float32")) == ([7, 0], [0, 0])
    with pytest.raises(ConfigError, match="borrows 8 bytes, and cannot grow to 12"):
        borrowed.reset([1.0, 2.0, 3.0])
