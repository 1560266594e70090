- name: Look for a configuration that somebody else wrote
  ansible.builtin.shell: |
    [ ! -r /etc/default/accel-exporter ] || . /etc/default/accel-exporter
    for file in "$ACCEL_EXPORTER_CONFIG_FILE" /etc/accel-exporter/config.yaml; do
        if [ -f "$file" ] && ! grep -qF {{ accel_exporter_mark | quote }} "$file"; then echo "$file"; break; fi
    done
  register: accel_exporter_foreign
  changed_when: false
  check_mode: false

- name: Lose none of its settings
  ansible.builtin.assert:
    that: accel_exporter_foreign.stdout == ""
    fail_msg: >-
      The role did not write {{ accel_exporter_foreign.stdout }}. Put its settings into accel_exporter_config, remove it,
      and take ACCEL_EXPORTER_CONFIG_FILE out of /etc/default/accel-exporter.
    quiet: true

- name: Write the configuration
  vars:
    expected: "{{ {} if accel_exporter_expect == '' else {'health': {'expect': accel_exporter_expect}} }}"
  ansible.builtin.copy:
    content: "{{ accel_exporter_mark }}\n{{ accel_exporter_config | combine(expected, recursive=true) | to_nice_yaml(indent=2) }}"
    dest: /etc/accel-exporter/config.yaml
    mode: "0644"
    validate: /usr/bin/accel-exporter check-config %s
  notify: Restart accel-exporter

# The Slurm scripts read this file too. Lines of your own come after the block, and so win.
- name: Name the configuration
  ansible.builtin.blockinfile:
    path: /etc/default/accel-exporter
    create: true
    insertbefore: BOF
    marker: "# {mark} accel_exporter: node"
    block: ACCEL_EXPORTER_CONFIG_FILE=/etc/accel-exporter/config.yaml
  notify: Restart accel-exporter

- name: Make the folder of the service's drop-ins
  ansible.builtin.file: {path: /etc/systemd/system/accel-exporter.service.d, state: directory, mode: "0755"}

- name: Let the service read the token
  ansible.builtin.copy:
    src: "{{ accel_exporter_share }}/systemd/usage.conf"
    remote_src: true
    dest: /etc/systemd/system/accel-exporter.service.d/usage.conf
    mode: "0644"
  notify: Restart accel-exporter

- name: Look for Slurm
  ansible.builtin.stat:
    path: "{{ accel_exporter_slurm_folder | dirname }}"
  register: accel_exporter_slurm
  when: accel_exporter_slurm_folder != ""

# They are copies, since Slurm drains a node whose prolog has gone with a package.
- name: Copy the Slurm scripts
  when: accel_exporter_slurm.stat.exists | default(false)
  block:
    - name: Make their folder
      ansible.builtin.file: {path: "{{ accel_exporter_slurm_folder }}", state: directory, mode: "0755"}

    - name: Copy each
      ansible.builtin.copy:
        src: "{{ accel_exporter_share }}/slurm/{{ item }}"
        remote_src: true
        dest: "{{ accel_exporter_slurm_folder }}/{{ item }}"
        mode: "0755"
      loop: "{{ ['forget-jobs.sh', 'prolog.sh', 'epilog.sh'] + (['health-check.sh'] if accel_exporter_slurm_drains | bool else []) }}"

- name: Apply the changes
  ansible.builtin.meta: flush_handlers

- name: Start the service
  ansible.builtin.systemd: {name: accel-exporter, state: started, enabled: true}
