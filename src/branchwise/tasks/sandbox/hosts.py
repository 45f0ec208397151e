"""What keeps bubblewrap from starting on the usual hosts, and the step that lets it."""

from pathlib import Path

APPARMOR_SWITCH = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
CONTAINER_MARKS = (
    Path("/.dockerenv"),
    Path("/run/.containerenv"),
    Path("/run/secrets/kubernetes.io"),
)


def remedy(bubblewrap: str | None) -> str:
    if any(mark.exists() for mark in CONTAINER_MARKS):
        return (
            "A container has to allow it its namespaces: start Docker or Podman with "
            "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined`, or give a pod "
            "a seccompProfile and an appArmorProfile of the type Unconfined. On an Ubuntu host, "
            f"also run `sudo sysctl kernel.{APPARMOR_SWITCH.name}=0` there."
        )
    if APPARMOR_SWITCH.exists() and APPARMOR_SWITCH.read_text().strip() == "1":
        profile = f"abi <abi/4.0>, profile bwrap {bubblewrap} flags=(unconfined) {{ userns, }}"
        return (
            f"AppArmor denies it its namespaces, as on Ubuntu 24.04. To allow them, run `echo "
            f"'{profile}' | sudo tee /etc/apparmor.d/bwrap && "
            "sudo apparmor_parser -r /etc/apparmor.d/bwrap`."
        )
    return "It needs user namespaces, so `sysctl user.max_user_namespaces` has to be above 0."
