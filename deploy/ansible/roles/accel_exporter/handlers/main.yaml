- name: Restart accel-exporter
  vars: &python
    ansible_python_interpreter: "{{ accel_exporter_python }}"
  ansible.builtin.systemd: {name: accel-exporter, state: restarted, daemon_reload: true}

- name: Reload Prometheus
  vars: *python
  ansible.builtin.systemd: {name: prometheus, state: reloaded, enabled: true}
  when: accel_exporter_servers.results[0].stat.exists

- name: Restart Grafana
  vars: *python
  ansible.builtin.systemd: {name: grafana-server, state: restarted, enabled: true}
