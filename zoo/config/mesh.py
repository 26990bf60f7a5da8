"""Settings of the device mesh, and of the processes that share it."""

from dataclasses import dataclass

from zoo.config.section import Section


@dataclass(frozen=True)
class MeshConfig(Section):
    """How the devices are arranged. The batch is split over both axes."""

    prefix = "mesh."

    data: int = -1
    """Devices that split each weight and its optimizer state (FSDP); -1 takes the remaining devices."""
    expert: int = 1
    """Devices that split the experts; -1 takes the remaining devices."""

    def validate(self) -> None:
        for name in ("data", "expert"):
            self.require(getattr(self, name) > 0 or getattr(self, name) == -1, name, "set it above 0, or to -1")
        self.require((self.data, self.expert) != (-1, -1), "data", "only one axis can take the rest, so give it a size")


@dataclass(frozen=True)
class DistributedConfig(Section):
    """How several processes find each other. By default there is one."""

    prefix = "distributed."

    coordinator: str | None = None
    """HOST:PORT of process 0."""
    num_processes: int | None = None
    """Processes in the run."""
    process_id: int | None = None
    """This process's number, from 0."""
    detect: bool = False
    """Let JAX read the three settings above from the cluster (Slurm, Open MPI, Cloud TPU)."""
    timeout_s: int = 60
    """Seconds of silence after which a process counts as dead, and the others exit."""

    def validate(self) -> None:
        self.require_positive("num_processes", "timeout_s")
        self.require_non_negative("process_id")
        names = ("coordinator", "num_processes", "process_id")
        if not self.detect and any(getattr(self, name) is not None for name in names):
            for name in names:
                self.require(getattr(self, name) is not None, name, f"set all of {', '.join(names)}, or none")
        if self.coordinator is not None:
            self.require(self.coordinator.rpartition(":")[2].isdigit(), "coordinator", "write it as HOST:PORT")
        if self.process_id is not None and self.num_processes is not None:
            self.require(self.process_id < self.num_processes, "process_id", f"set it below {self.num_processes}")
