"""Files that are kept open, on the kernel's own sysfs. A network interface stands for a device that comes and goes."""

import os
import subprocess
import sys

from tests.support import needs

PRELUDE = """
import os, resource, subprocess
from exporter.linux.files import Files
def ip(words): subprocess.run(["ip", "link", *words.split()], check=True)
def count(): return len(os.listdir("/proc/self/fd"))
ip("add near mtu 1300 type veth peer name far")
before, files = count(), Files("/sys/class/net/near").kept_open()
"""


def printed(script):
    if os.getuid() != 0:
        needs.missing("root, for a sysfs of its own")
    inside = "sh", "-c", 'mount -t sysfs none /sys && exec "$0" -c "$1"', sys.executable, PRELUDE + script
    return subprocess.check_output([needs.program("unshare"), "--net", "--mount", *inside], text=True).split()


def test_an_open_attribute_follows_its_value_its_removal_and_its_successor():
    script = """
print(*(files.integer("mtu") for _ in range(3)), count() - before)
ip("set near mtu 1400"); print(files.integer("mtu"))
ip("delete near"); print(files.integer("mtu"), count() - before)
ip("add near mtu 1200 type veth peer name far"); files.integer("mtu"); files.integer("mtu")
ip("delete near"); ip("add near mtu 1100 type veth peer name far"); print(files.integer("mtu"))
files.integer("mtu"); del files; print(count() - before)
"""
    assert printed(script) == ["1300", "1300", "1300", "1", "1400", "None", "0", "1100", "0"]


def test_at_most_a_quarter_of_the_descriptors_are_kept_and_the_rest_are_read_all_the_same():
    script = """
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
folders = [Files("/sys/class/net/near").kept_open() for _ in range(100)]
print(*{one.integer("mtu") for one in folders * 3}, count() - before)
"""
    assert printed(script) == ["1300", "10"]
