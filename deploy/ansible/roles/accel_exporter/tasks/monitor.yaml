- name: List the nodes for `collect`, `top` and `why`
  ansible.builtin.copy:
    content: "{{ accel_exporter_mark }}\n{{ accel_exporter_addresses | join('\n') }}\n"
    dest: /etc/accel-exporter/nodes
    mode: "0644"

- name: Name that list
  ansible.builtin.blockinfile:
    path: /etc/default/accel-exporter
    create: true
    insertbefore: BOF
    marker: "# {mark} accel_exporter: monitor"
    block: ACCEL_COLLECT_ARGUMENTS="--hosts /etc/accel-exporter/nodes"

- name: Collect the ledger every 15 minutes
  ansible.builtin.systemd: {name: accel-exporter-collect.timer, state: started, enabled: true}

# Prometheus reads this file again by itself.
- name: Write Prometheus' targets
  ansible.builtin.copy:
    content: "{{ [{'targets': accel_exporter_addresses}] | to_nice_json }}\n"
    dest: /etc/accel-exporter/targets.json
    mode: "0644"

- name: Make the folder of the rules
  ansible.builtin.file: {path: /etc/accel-exporter/rules, state: directory, mode: "0755"}

- name: Copy the rules
  ansible.builtin.copy:
    src: "{{ accel_exporter_share }}/prometheus/{{ item }}"
    remote_src: true
    dest: /etc/accel-exporter/rules/{{ item }}
    mode: "0644"
  loop: [alerts.yaml, recording.yaml]
  notify: Reload Prometheus

- name: Look for Prometheus and Grafana
  ansible.builtin.stat:
    path: "{{ item }}"
    get_checksum: false
  loop: ["{{ accel_exporter_prometheus_config }}", "{{ accel_exporter_grafana_provisioning }}"]
  register: accel_exporter_servers

- name: Configure Prometheus
  ansible.builtin.import_tasks: prometheus.yaml
  when: accel_exporter_servers.results[0].stat.exists

- name: Give Grafana the dashboards and a data source
  ansible.builtin.copy:
    content: "{{ accel_exporter_mark }}\n{{ {'apiVersion': 1} | combine(item.value) | to_nice_yaml(indent=2) }}"
    dest: "{{ accel_exporter_grafana_provisioning }}/{{ item.key }}/accel-exporter.yaml"
    mode: "0644"
  loop: "{{ files | dict2items }}"
  loop_control: {label: "{{ item.key }}"}
  vars:
    files:
      dashboards:
        providers:
          - {name: accel-exporter, folder: Accelerators, type: file, options: {path: "{{ accel_exporter_share }}/grafana/dashboards"}}
      datasources:
        datasources:
          - {name: accel-exporter, type: prometheus, access: proxy, url: "{{ accel_exporter_prometheus_url }}"}
  when: accel_exporter_servers.results[1].stat.exists
  notify: Restart Grafana

- name: Say what was not found
  ansible.builtin.debug:
    msg: "There is no {{ item.item }}, so that server is not set up. Install it, and run this again."
  loop: "{{ accel_exporter_servers.results }}"
  loop_control: {label: "{{ item.item }}"}
  when: item.item != "" and not item.stat.exists
