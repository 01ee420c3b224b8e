"""A Jetson's identity and sensors, from sysfs. Any file may be missing or refuse to be read."""

import re
from dataclasses import dataclass
from pathlib import Path

# NC is an unconnected channel, and the other is already counted in VIN_SYS_5V0.
UNCOUNTED_RAILS = ("NC", "VDDQ_VDD2_1V8AO")
WHOLE_MODULE_RAILS = ("VDD_IN", "5V_IN")
GPU_NAMES = re.compile(r"\.(gpu|ga10b|gv11b)$|gpu-gpc")
THROTTLES = re.compile(r"cpufreq|devfreq|throttle-alert")  # the cooling devices that slow a clock, unlike the fan


@dataclass(frozen=True)
class Reading:
    watts: float | None
    celsius: float | None  # the hottest zone
    gpu_mhz: float | None
    cpu_mhz: float | None
    ram_mb: float | None  # in use on the whole board, including the GPU's
    too_hot: bool
    overcurrents: int  # since boot; each one cut the clocks for a moment


@dataclass(frozen=True)
class Jetson:
    root: Path
    module: str
    l4t: str

    @classmethod
    def find(cls, root: Path = Path("/")) -> "Jetson | None":
        module = _text(root / "proc/device-tree/model")
        release = re.match(r"# R(\d+).*?REVISION: ([\d.]+)", _text(root / "etc/nv_tegra_release"))
        if not release and "Jetson" not in module:
            return None
        return cls(root, module or "Jetson", ".".join(release.groups()) if release else "")

    @property
    def power_mode(self) -> str | None:
        """The nvpmodel mode's name. Its number means different things on different modules."""
        if not (mode := re.search(r"pmode:(\d+)", _text(self.root / "var/lib/nvpmodel/status"))):
            return None
        modes = _text(self.root / "etc/nvpmodel.conf")
        names = dict(re.findall(r"(?m)^<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)", modes))
        return names.get(str(int(mode[1])), f"mode {int(mode[1])}")

    @property
    def clocks_pinned(self) -> bool | None:
        """Whether jetson_clocks has stopped the GPU from slowing down between frames."""
        least, most = (self._gpu_mhz(name) for name in ("min_freq", "max_freq"))
        return None if most is None else least == most

    def read(self) -> Reading:
        cooling = self.root.glob("sys/class/thermal/cooling_device*")
        memory = dict(re.findall(r"(?m)^(MemTotal|MemAvailable):\s*(\d+)", _text(self.root / "proc/meminfo")))
        return Reading(
            watts=self._watts(),
            celsius=self._largest("sys/class/thermal/thermal_zone*/temp", 1e3, ignoring="PMIC"),
            gpu_mhz=self._gpu_mhz("cur_freq"),
            cpu_mhz=self._largest("sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq", 1e3),
            ram_mb=(int(memory["MemTotal"]) - int(memory["MemAvailable"])) / 1024 if len(memory) == 2 else None,
            too_hot=any(THROTTLES.search(_text(one / "type")) and _number(one / "cur_state") for one in cooling),
            overcurrents=sum(_number(path) or 0 for path in self.root.glob("sys/class/hwmon/hwmon*/oc*_event_cnt")),
        )

    def _watts(self) -> float | None:
        """The module's total power. None if a rail cannot be read, because a partial sum would be misleading."""
        rails: dict[str, float | None] = {}
        for label in self.root.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[123]_label"):
            millivolts, milliamps = (
                _number(label.with_name(f"{kind}{label.name[2]}_input")) for kind in ("in", "curr")
            )
            rails[_text(label)] = None if millivolts is None or milliamps is None else millivolts * milliamps / 1e6
        whole = [rails[name] for name in WHOLE_MODULE_RAILS if name in rails]
        parts = whole or [watts for name, watts in rails.items() if name not in UNCOUNTED_RAILS]
        return sum(max(0.0, watts or 0.0) for watts in parts) if parts and None not in parts else None

    def _gpu_mhz(self, name: str) -> float | None:
        gpus = (one for one in self.root.glob("sys/class/devfreq/*") if GPU_NAMES.search(one.name))
        return max((hertz / 1e6 for one in gpus if (hertz := _number(one / name)) is not None), default=None)

    def _largest(self, pattern: str, unit: float, ignoring: str | None = None) -> float | None:
        """The largest value in the matching files. A thermal zone that is off reads -256 degrees, and is skipped."""
        paths = [one for one in self.root.glob(pattern) if not ignoring or ignoring not in _text(one.with_name("type"))]
        values = [value / unit for value in map(_number, paths) if value is not None]
        return max((value for value in values if value > -256), default=None)


def _text(path: Path) -> str:
    try:
        with path.open("rb", buffering=0) as file:  # a sleeping sensor answers EAGAIN, which reads as None here
            return (file.read() or b"").decode(errors="replace").strip("\0\n ")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.removeprefix("-").isdecimal() else None
