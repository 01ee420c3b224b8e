"""The files that each Jetson module shows, in their form, with made-up readings."""

NANO_RAILS = {"1-0040/hwmon/hwmon1": [("VDD_IN", 5000, 1600), ("VDD_CPU_GPU_CV", 5000, 600), ("VDD_SOC", 5000, 400)]}

BOARDS = {
    "Orin Nano": ("R36 (release), REVISION: 4.3", "17000000.gpu", NANO_RAILS),
    "Orin NX": ("R39 (release), REVISION: 2.0", "17000000.gpu", NANO_RAILS),
    "AGX Orin": (
        "R36 (release), REVISION: 4.0",
        "17000000.gpu",
        {
            "1-0040/hwmon/hwmon3": [
                ("VDD_GPU_SOC", 20000, 500),
                ("VDD_CPU_CV", 20000, 100),
                ("VIN_SYS_5V0", 5000, 800),
            ],
            "1-0041/hwmon/hwmon4": [("NC", 0, 0), ("VDDQ_VDD2_1V8AO", 5000, 200), ("NC", 8, -40)],
        },
    ),
    "AGX Thor": (
        "R38 (release), REVISION: 2.0",
        "gpu-gpc-0",
        {"2-0040/hwmon/hwmon4": [("VDD_GPU", 20000, 1000), ("VDD_CPU_SOC_MSS", 20000, 400), ("VIN_SYS_5V0", 5000, -8)]},
    ),
    "AGX Xavier": (
        "R35 (release), REVISION: 6.0",
        "17000000.gv11b",
        {
            "1-0040/hwmon/hwmon3": [("GPU", 19000, 200), ("CPU", 19000, 100), ("SOC", 19000, 100)],
            "1-0041/hwmon/hwmon4": [("CV", 19000, 0), ("VDDRQ", 19000, 100), ("SYS5V", 5000, 500)],
        },
    ),
}


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def write_board(root, module):
    release, gpu, monitors = BOARDS[module]
    files = {
        "proc/device-tree/model": f"NVIDIA Jetson {module} Developer Kit\0",
        "proc/meminfo": "MemTotal:        8192000 kB\nMemFree:  100 kB\nMemAvailable:    6144000 kB",
        "etc/nv_tegra_release": f"# {release}, GCID: 1, BOARD: generic, EABI: aarch64\n# KERNEL_VARIANT: oot",
        "etc/nvpmodel.conf": "# < POWER_MODEL ID=id_num NAME=mode_name >\n< POWER_MODEL ID=0 NAME=15W >\n"
        "CPU_ONLINE CORE_0 1\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >",
        "var/lib/nvpmodel/status": "pmode:0002 fmode:quiet",
        "sys/class/hwmon/hwmon5/oc3_event_cnt": 7,
        "sys/class/devfreq/15480000.nvdec/cur_freq": 2_000_000_000,
        "sys/devices/system/cpu/cpufreq/policy0/scaling_cur_freq": 729_600,
        "sys/devices/system/cpu/cpufreq/policy4/scaling_cur_freq": 1_728_000,
    }
    for name, megahertz in (("min", 306), ("cur", 612), ("max", 1020)):
        files[f"sys/class/devfreq/{gpu}/{name}_freq"] = megahertz * 10**6
    for number, (zone, temp) in enumerate({"cpu": 48500, "gpu": 51250, "cv0": -256000, "PMIC-Die": 100000}.items()):
        files |= {f"sys/class/thermal/thermal_zone{number}/{k}": v for k, v in (("type", zone), ("temp", temp))}
    for number, (kind, state) in enumerate({"cpufreq-cpu0": 0, f"devfreq-{gpu}": 0, "pwm-fan": 2}.items()):
        files |= {f"sys/class/thermal/cooling_device{number}/{k}": v for k, v in (("type", kind), ("cur_state", state))}
    for monitor, rails in monitors.items():
        folder = f"sys/bus/i2c/drivers/ina3221/{monitor}"
        files |= {f"{folder}/in7_label": "sum of shunt voltages", f"{folder}/in7_input": 9000}
        for channel, rail in enumerate(rails, 1):
            names = (f"in{channel}_label", f"in{channel}_input", f"curr{channel}_input")
            files |= {f"{folder}/{name}": value for name, value in zip(names, rail, strict=True)}
    write_files(root, files)
    return root
