#!/bin/bash
# A plug-in for node-problem-detector: check-accelerators.sh HOST PORT [QUERY, such as strict=1]
# It exits 0 if the node may take work, 1 if not, and 2 if it cannot tell. It needs only bash, since the
# detector's image has neither Python nor curl.

ask() {
    exec 3<> "/dev/tcp/$1/$2" || return
    printf 'GET /api/v1/health?format=text%s HTTP/1.0\r\n\r\n' "${3:+&$3}" >&3
    read -r -t 3 _ code _ <&3 || return
    while read -r -t 3 header <&3 && [ "$header" != $'\r' ]; do :; done
    read -r -t 3 summary <&3
}
ask "$@" 2> /dev/null

case $code:$summary in
    *": simulated: "*) status=2 summary="unknown: the exporter at $1:$2 is a demo" ;;
    200:healthy:* | 200:degraded:*) status=0 ;;
    503:failed:* | 503:degraded:*) status=1 ;;
    503:unknown:*) status=2 ;;
    *) status=2 summary="unknown: no answer from the exporter at $1:$2" ;;
esac
echo "$summary"
exit $status
