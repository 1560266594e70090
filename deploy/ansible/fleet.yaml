# ansible-playbook -i INVENTORY deploy/ansible/fleet.yaml
# docs/fleet.md has the steps, and roles/accel_exporter/defaults/main.yaml the variables.
- name: Install accel-exporter
  hosts: accel_nodes:accel_monitor
  become: true
  # Facts need a Python, which the package brings.
  gather_facts: false
  roles: [accel_exporter]
