"""What a restart must not erase: the folder, the machine that it belongs to, and when it is read and written."""
