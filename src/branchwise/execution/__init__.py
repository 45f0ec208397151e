"""Running stages on leased devices and on other machines, and checking a machine."""
