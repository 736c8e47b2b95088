"""StableHLO's test vectors, and the TCCG benchmark's index patterns."""

import csv
import json

import ml_dtypes
import numpy as np
import pytest

import meshmul as mm


def load(tensor):
    dtype = np.dtype(getattr(ml_dtypes, tensor["dtype"], tensor["dtype"]))
    values = [complex(*x) if isinstance(x, list) else x for x in tensor["values"]]
    return np.array(values, dtype).reshape(tensor["shape"])


def test_stablehlo(cases):
    checked = 0
    for case in json.loads((cases / "stablehlo_dot_general.json").read_text())["cases"]:
        axes = case["dimension_numbers"]
        numbers = [
            [axes[f"{side}_{kind}"] for side in ("lhs", "rhs")] for kind in ("contracting", "batch")
        ]
        lhs, rhs = (load(case[side]).astype(case["operand_dtype"]) for side in ("lhs", "rhs"))
        expected = load(case["expected"])
        if "float8" in case["operand_dtype"]:
            with pytest.raises(TypeError, match="float8"):
                mm.dot_general(lhs, rhs, numbers)
            continue
        result = np.asarray(mm.dot_general(lhs, rhs, numbers, None, expected.dtype))
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape), case["name"]
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(result, expected, err_msg=case["name"])
        else:
            # The stored answers were themselves summed in the result's type.
            sizes = np.asarray(
                mm.dot_general(abs(lhs.astype(complex)), abs(rhs.astype(complex)), numbers)
            )
            terms = np.prod([lhs.shape[axis] for axis in axes["lhs_contracting"]]) + 2
            bound = terms * float(ml_dtypes.finfo(expected.dtype).eps) * sizes
            assert (abs(result.astype(complex) - expected.astype(complex)) <= bound).all(), case[
                "name"
            ]
        checked += 1
    assert checked == 95


@pytest.mark.parametrize("primes", [[2, 3, 5, 7, 11, 13, 17], [16, 8, 4, 24, 3, 32, 2]])
def test_tccg(cases, primes):
    rng = np.random.default_rng(0)
    rows = list(csv.DictReader((cases / "tccg.csv").read_text().splitlines()))
    assert rows
    for row in rows:
        terms = row["einsum"].split("->")[0].split(",")
        extents = dict(zip(sorted(set("".join(terms))), primes, strict=False))
        a, b = (rng.integers(-3, 4, [extents[x] for x in term]).astype("f4") for term in terms)
        np.testing.assert_array_equal(
            mm.einsum(row["einsum"], a, b), np.einsum(row["einsum"], a, b, optimize=True)
        )
