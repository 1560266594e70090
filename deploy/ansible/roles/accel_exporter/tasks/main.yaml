- name: Install the package
  ansible.builtin.import_tasks: install.yaml

# RHEL 8's own Python is too old for a current Ansible.
- name: Configure the host, with the package's Python
  vars:
    ansible_python_interpreter: "{{ accel_exporter_python }}"
  when: not ansible_check_mode or accel_exporter_found.installed
  block:
    - name: Make the folder of the configuration
      ansible.builtin.file: {path: /etc/accel-exporter, state: directory, mode: "0755"}

    - name: Write the usage token
      ansible.builtin.copy:
        content: "{{ accel_exporter_usage_token }}\n"
        dest: /etc/accel-exporter/usage-token
        owner: root
        group: accel-secrets
        mode: "0640"
      no_log: true
      diff: false

    - name: Configure a node
      ansible.builtin.import_tasks: node.yaml
      when: accel_exporter_is_node | bool

    - name: Configure the monitor
      ansible.builtin.import_tasks: monitor.yaml
      when: accel_exporter_is_monitor | bool
