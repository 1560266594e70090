from hypothesis import given
from hypothesis import strategies as st

from exporter.linux import fdinfo
from tests.support.trees import A


def test_fdinfo_of_i915_and_xe():
    head = f"pos:\t0\ndrm-pdev:\t{A}\ndrm-client-id:\t4\n"
    i915 = (
        head
        + "drm-resident-local0:\t3 MiB\ndrm-resident-system0:\t9 MiB\ndrm-engine-video:\t{} ns\ndrm-engine-capacity-video:\t2\n"
    )
    assert fdinfo.parse(i915.format(0)).memory == 3 << 20
    assert fdinfo.parse(i915.format(10**9)).busy_since(fdinfo.parse(i915.format(0)), 2) == 0.25
    xe = head + "drm-resident-vram0:\t8 KiB\ndrm-cycles-ccs:\t{}\ndrm-total-cycles-ccs:\t{}\n"
    assert fdinfo.parse(xe.format(400, 2000)).busy_since(fdinfo.parse(xe.format(100, 1000)), 99) == 0.3


KEYS = st.sampled_from(
    [
        "engine-gfx",
        "engine-capacity-gfx",
        "cycles-rcs",
        "total-cycles-rcs",
        "memory-vram",
        "resident-vram",
        "x",
    ]
)


LINES = st.lists(
    st.builds(
        "drm-{}:\t{}{}".format, KEYS, st.integers(-1, 10**25), st.sampled_from(["", " ns", " KiB", " ?"])
    )
    | st.text()
)


@given(LINES, LINES, st.floats(0, 10))
def test_any_fdinfo_gives_a_share_of_time_or_nothing(before, after, seconds):
    old, new = (
        fdinfo.parse("\n".join([f"drm-pdev:\t{A}", "drm-client-id:\t1", *lines])) for lines in (before, after)
    )
    assert 0 <= (new.busy_since(old, seconds) or 0) <= 1
    assert (new.memory or 0) >= 0
