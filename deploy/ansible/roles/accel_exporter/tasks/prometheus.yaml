- name: Read Prometheus' configuration
  ansible.builtin.slurp:
    path: "{{ accel_exporter_prometheus_config }}"
  register: accel_exporter_prometheus
  no_log: true

- name: Scrape no node twice
  ansible.builtin.assert:
    that: "'/etc/accel-exporter/targets.json' in text or text is not search(job)"
    fail_msg: >-
      {{ accel_exporter_prometheus_config }} already has a job named accel-exporter. Take it and its rule files out,
      or set accel_exporter_prometheus_config to "".
    quiet: true
  vars:
    text: "{{ accel_exporter_prometheus.content | b64decode }}"
    job: '(?m)^[^#\n]*job_name.?: *.?accel-exporter(?![\w-])'

- name: Add the job
  ansible.builtin.import_tasks: prometheus-entry.yaml
  vars:
    key: scrape_configs
    known_by: /etc/accel-exporter/targets.json
    entry: "{job_name: accel-exporter, scrape_interval: 15s, file_sd_configs: [{files: [{{ known_by }}]}]}"

- name: Add the rules
  ansible.builtin.import_tasks: prometheus-entry.yaml
  vars:
    key: rule_files
    known_by: /etc/accel-exporter/rules/
    entry: "{{ known_by }}*.yaml"
