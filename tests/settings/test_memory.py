import pytest

from traxel import UsageError
from traxel.settings.memory import check_fits_in_memory


@pytest.mark.parametrize(
    ("n_bytes", "device_bytes", "message"),
    [
        (4 * 10**15, None, r"^A batch takes 4,000,000\.0 GB, and this machine has [\d,.]+\. Lower it\.$"),
        (10**400, None, "takes over 1e15 GB"),
        (2 * 10**8 + 1, 2 * 10**8, r"takes 0\.2 GB, and the devices have 0\.2\."),
    ],
    ids=["host", "beyond a float", "devices"],
)
def test_only_what_memory_cannot_hold_is_refused(n_bytes, device_bytes, message):
    check_fits_in_memory("A batch", 2 * 10**8, "Lower it.", device_bytes)
    with pytest.raises(UsageError, match=message):
        check_fits_in_memory("A batch", n_bytes, "Lower it.", device_bytes)
