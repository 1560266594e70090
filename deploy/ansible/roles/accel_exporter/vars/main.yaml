accel_exporter_python: /usr/lib/accel-exporter/python/bin/python3
accel_exporter_share: /usr/share/accel-exporter/deploy
accel_exporter_mark: "# The Ansible role accel_exporter writes this file."
accel_exporter_is_node: "{{ 'accel_nodes' in group_names }}"
accel_exporter_is_monitor: "{{ 'accel_monitor' in group_names }}"
accel_exporter_addresses: >-
  {%- set found = [] -%}
  {%- for name in groups.accel_nodes | default([]) -%}
  {%- set host = hostvars[name].ansible_host | default(name) -%}
  {%- set usual = ('[%s]:9455' if ':' in host else '%s:9455') % host -%}
  {{- found.append(hostvars[name].accel_exporter_address | default(usual)) or '' -}}
  {%- endfor -%}
  {{ found }}
