# The list gets one entry, indented as its others are. The rest of the file, with its comments, stays as it is.
# If promtool refuses the result, as for a list that is written on one line, nothing changes.
- name: Add an entry to {{ key }}
  vars:
    text: "{{ accel_exporter_prometheus.content | b64decode }}"
    key_line: '(?m)^{{ key }}: *(?:#.*)?\r?$'
    first_entry: '(?:\n *(?:#.*)?\r?)*\n( *)- '
    indent: "{{ text | regex_findall(key_line ~ first_entry) | first | default('  ') }}"
    new_key: "{{ key }}:\n"
  ansible.builtin.lineinfile:
    path: "{{ accel_exporter_prometheus_config }}"
    insertafter: "{{ key_line }}"
    line: "{{ '' if text is search(key_line) else new_key }}{{ indent }}- {{ entry }}"
    backup: true
    validate: promtool check config --syntax-only %s
  when: known_by not in text
  # The file may have passwords.
  diff: false
  notify: Reload Prometheus
