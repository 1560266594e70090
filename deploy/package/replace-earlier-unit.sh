# Before there were packages, the exporter was installed into /opt, with a unit in /etc that hides the package's.
# That unit is kept as accel-exporter.service.before-package, and /opt is left as it is, for the way back.
replace_earlier_unit() {
    unit=/etc/systemd/system/accel-exporter.service
    [ -f /opt/accel-exporter/pyvenv.cfg ] && grep -qs '^ExecStart=/opt/accel-exporter/bin/accel-exporter' $unit || return 0
    # Without its plug-in, a device would be lost and its node drained.
    for points in /opt/accel-exporter/lib/python*/site-packages/*.dist-info/entry_points.txt; do
        grep -qsF '[accel_exporter.backends]' "$points" || continue
        plugin=${points##*/site-packages/}
        plugin=${plugin%%-*}
        set -- /usr/lib/accel-exporter/python/lib/python*/site-packages/"$plugin"-*.dist-info
        [ -d "$1" ] && continue
        echo "accel-exporter: the service stays on /opt/accel-exporter, which has the plug-in $plugin." >&2
        echo "accel-exporter: install that plug-in as /usr/share/accel-exporter/docs/installing.md says, and then this package again." >&2
        return 0
    done
    cp -p $unit $unit.before-package
    # The sum is that of the unit of release 0.3.0. One that was changed keeps its changes.
    if [ "$(sha256sum < $unit)" = "19fe05a000f51bb1d70df771b15c70892409006e5dc43b09f7ea6f9a98a74701  -" ]; then
        rm $unit
        link=/etc/systemd/system/multi-user.target.wants/accel-exporter.service
        [ ! -L $link ] || ln -sfn /usr/lib/systemd/system/accel-exporter.service $link
    else
        sed -i 's|=/opt/accel-exporter/bin/accel-exporter|=/usr/bin/accel-exporter|' $unit
        echo "accel-exporter: $unit has changes of yours, so it stays, and now starts the package's command." >&2
    fi
}
