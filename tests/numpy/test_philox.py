import pytest

from hipserve_kernels.numpy.philox import philox
from tests.numpy import scalars

# Known answers for philox4x32 with 10 rounds, from the kat_vectors file of Random123: counter, key, result.
VECTORS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize("generator", [philox, scalars.philox], ids=["kernel", "oracle"])
@pytest.mark.parametrize(("counter", "key", "words"), VECTORS)
def test_published_vectors(generator, counter, key, words):
    seed = key[0] + (key[1] << 32)
    assert generator(seed, *counter) == words
    assert generator(seed - 2**64, *counter) == words  # as an INT64 holds it
