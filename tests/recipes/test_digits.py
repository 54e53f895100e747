"""The default recipe's data."""

import torch
from sklearn.datasets import load_digits

from acctrain.recipes import Digits


def test_the_data_is_what_scikit_learn_loads():
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    torch.testing.assert_close(Digits().build_data().eval.tensors, (pixels[::5].float() / 8 - 1, digits[::5]))
