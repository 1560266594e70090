"""Tenstorrent's Wormhole and Blackhole cards."""
