"""Time steps with the vector instructions, and with plain Numba code in their place."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from common import header, row

import gpytorch_hat

CASES = (3, 30, 300)
# Tuples of eight numbers, which LLVM may vectorise by itself.
PLAIN = """
import numba
plain = numba.njit(forceinline=True, fastmath={"contract", "reassoc"}, _nrt=False)
def define(head, body):
    exec(f"@plain\\ndef {head}:\\n    {body}", globals())
def lanes(text, join=", "):
    return join.join(text.replace("#", str(k)) for k in range(LANES))
define("load(a, at)", "return " + lanes("pick(a, at + #)"))
define("store(a, at, v)", lanes("a[numba.uint64(at + #)] = v[#]", "; "))
define("splat(s)", "return " + lanes("s"))
define("fma(a, b, c)", "return " + lanes("a[#] * b[#] + c[#]"))
define("between(v, start, stop)", "return " + lanes("(v[#] if start <= # < stop else 0.0)"))
define("total(v)", "return " + lanes("v[#]", " + "))
"""
TIMES = f"""
from common import Tutorial, seconds, series, training_step
print(*(seconds(training_step(Tutorial(*series(200_000), None, b)), 1) for b in {CASES}))
"""


def times(folder, **variables):
    paths = os.pathsep.join([str(folder), str(Path(__file__).parent)])
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | variables | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": cache}
        output = subprocess.check_output([sys.executable, "-c", TIMES], env=variables, cwd=cache)
    return list(map(float, output.split()))


if __name__ == "__main__":
    package = Path(gpytorch_hat.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(package, Path(folder) / package.name) / "_elimination" / "simd.py"
        source.write_text(source.read_text() + PLAIN)
        results = times(package.parent), times(folder), times(folder, NUMBA_SLP_VECTORIZE="1")
    header("b (n = 200,000)", "step, s", "plain", "plain, with LLVM's vectoriser", "gain")
    for b, ours, *others in zip(CASES, *results, strict=True):
        row(b, *(f"{time:.3f}" for time in (ours, *others)), f"{min(others) / ours:.1f}x")
