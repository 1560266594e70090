# Each list gets one entry, indented as its others are. The rest of the file, with its comments, stays as it is.
- name: Read Prometheus' configuration
  ansible.builtin.slurp:
    path: "{{ accel_exporter_prometheus_config }}"
  register: accel_exporter_prometheus
  no_log: true

# promtool refuses a second job of the same name, and the file then stays as it was.
- name: Add the job and the rules
  vars:
    text: "{{ accel_exporter_prometheus.content | b64decode }}"
    key_line: '(?m)^{{ item.key }}: *(?:#.*)?\r?$'
    first_entry: '(?:\n *(?:#.*)?\r?)*\n( *)- '
    indent: "{{ text | regex_findall(key_line ~ first_entry) | first | default('  ') }}"
    new_key: "{{ item.key }}:\n"
  ansible.builtin.lineinfile:
    path: "{{ accel_exporter_prometheus_config }}"
    insertafter: "{{ key_line }}"
    line: "{{ '' if text is search(key_line) else new_key }}{{ indent }}- {{ item.entry }}"
    backup: true
    validate: promtool check config --syntax-only %s
  loop:
    - key: scrape_configs
      path: /etc/accel-exporter/targets.json
      entry: "{job_name: accel-exporter, scrape_interval: 15s, file_sd_configs: [{files: [/etc/accel-exporter/targets.json]}]}"
    - key: rule_files
      path: /etc/accel-exporter/rules/
      entry: /etc/accel-exporter/rules/*.yaml
  loop_control: {label: "{{ item.key }}"}
  when: item.path not in text
  diff: false
  notify: Reload Prometheus
