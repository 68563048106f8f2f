"""Meshes of devices, and the processes of several hosts."""
