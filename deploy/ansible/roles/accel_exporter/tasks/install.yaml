# `raw` and `script` are the two modules that need no Python on the host.
- name: Find the kind of package, the architecture and the installed version
  ansible.builtin.raw: >-
    if [ -f /etc/debian_version ]; then
    echo "found: deb $(dpkg --print-architecture) $(dpkg-query -W -f '${db:Status-Status}=${Version}' accel-exporter 2> /dev/null | sed -n 's/^installed=//p')";
    else
    echo "found: rpm $(uname -m) $(rpm -q --quiet accel-exporter && rpm -q --qf '%{VERSION}-%{RELEASE}' accel-exporter)";
    fi
  register: accel_exporter_answer
  changed_when: false
  check_mode: false

- name: Choose the package
  vars:
    words: "{{ (accel_exporter_answer.stdout_lines | select('match', 'found: ') | last).split() }}"
    name_form: "{{ 'accel-exporter_%s-1_%s.deb' if words[1] == 'deb' else 'accel-exporter-%s-1.%s.rpm' }}"
  ansible.builtin.set_fact:
    accel_exporter_found:
      file: "{{ (accel_exporter_packages ~ '/' ~ name_form % (accel_exporter_version, words[2])) | expanduser | realpath }}"
      installer: "{{ 'dpkg --install' if words[1] == 'deb' else 'rpm --upgrade' }}"
      installed: "{{ words[3:] == [accel_exporter_version ~ '-1'] }}"

- name: Check that the package is there
  ansible.builtin.assert:
    that: accel_exporter_found.file is file
    fail_msg: "There is no {{ accel_exporter_found.file }}. Run scripts/package, or set accel_exporter_packages."
    quiet: true
  when: not accel_exporter_found.installed

- name: Copy and install it
  ansible.builtin.script:
    cmd: "{{ accel_exporter_found.file | quote }}"
    executable: "{{ accel_exporter_found.installer }}"
  when: not accel_exporter_found.installed
