accel_exporter_python: /usr/lib/accel-exporter/python/bin/python3
accel_exporter_share: /usr/share/accel-exporter/deploy
accel_exporter_mark: "# The Ansible role accel_exporter writes this file."
accel_exporter_is_node: "{{ 'accel_nodes' in group_names }}"
accel_exporter_is_monitor: "{{ 'accel_monitor' in group_names }}"
accel_exporter_addresses: "{{ accel_exporter_address_text.split() }}"
accel_exporter_address_text: |
  {% for name in groups.accel_nodes | default([]) %}
  {% set host = hostvars[name].ansible_host | default(name) %}
  {{ hostvars[name].accel_exporter_address | default(('[%s]:9455' if ':' in host else '%s:9455') % host) }}
  {% endfor %}
