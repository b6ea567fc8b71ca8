"""The cases that `caffe2/record.py` recorded from the real Caffe2 operators."""

import dataclasses
import json
import pathlib

import numpy as np

_FOLDER = pathlib.Path(__file__).parent / "caffe2"


@dataclasses.dataclass
class Case:
    operator: str
    name: str
    args: dict
    duplicates: str | bool
    arrays: list

    def __getitem__(self, array):
        with np.load(_FOLDER / f"{self.operator}.npz") as file:
            return file[f"{self.name}/{array}"]

    def __contains__(self, array):
        return array in self.arrays


def cases(*operators):
    fields = [field.name for field in dataclasses.fields(Case)]
    found = [
        Case(**{name: case[name] for name in fields})
        for case in json.loads((_FOLDER / "cases.json").read_text())
        if case["operator"] in operators
    ]
    assert {case.operator for case in found} == set(operators)
    return found


def assert_matches(actual, expected, what=""):
    """Within 5e-5 of the largest expected entry."""
    bound = 5e-5 * np.abs(expected).max(initial=0)
    assert np.shape(actual) == np.shape(expected), what
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=what)


def assert_moved_alike(actual, expected, start, what=""):
    """Within 5e-5 of the largest movement, or the one float32 gap that may hide it."""
    assert np.shape(actual) == np.shape(expected), what
    error = np.abs(np.float64(actual) - expected)
    bound = 5e-5 * np.abs(np.float64(expected) - start).max(initial=0)
    assert (error <= bound + np.spacing(np.abs(expected))).all(), (what, error.max())
