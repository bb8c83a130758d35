import errno
import subprocess
from pathlib import Path

import pytest
from cases import skip_or_fail
from scenarios import CAMPAIGN

CSRC = Path(__file__).resolve().parents[2] / "csrc"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.mark.parametrize(
    ("flags", "rounds", "ring_error"),
    [(SANITIZERS, 5000 if CAMPAIGN else 300, 0), (["-DFDB_NO_IO_URING"], 20, errno.ENOSYS)],
    ids=["sanitized", "built without io_uring"],
)
def test_the_read_loop(request, tmp_path, flags, rounds, ring_error):
    if not ring_error:
        request.getfixturevalue("ring")
    compile_c = [
        "cc",
        "-std=gnu11",
        "-O1",
        "-g",
        "-pthread",
        "-Wall",
        "-Wextra",
        "-Werror",
        *flags,
        "-o",
        tmp_path / "test",
    ]
    if subprocess.run([*compile_c, "-xc", "-"], input=b"int main(void) { return 0; }").returncode:
        skip_or_fail("the C compiler has no sanitizer runtime")
    subprocess.run(
        [*compile_c, "-I", CSRC, Path(__file__).with_name("test_reader.c"), *CSRC.glob("*.c"), "-lm"], check=True
    )
    done = subprocess.run([tmp_path / "test", str(rounds), tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.split()) == (0, "", [str(ring_error), "0", "0"])
