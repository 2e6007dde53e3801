//! Creates the files through which NVIDIA's kernel modules show themselves: those in `/proc` and
//! `/sys`, the kernel's log and the device nodes.

use std::{
    fmt::Write,
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    sys::stat::{Mode, SFlag, makedev, mknod},
    time::{ClockId, clock_gettime},
};

use crate::hardware::{Gpu, pci_bus};

const LOG: &str = "dev/kmsg";
const GPU_MAJOR: u64 = 195;
const DRM_MAJOR: u64 = 226;
const CAPABILITY_MAJOR: u64 = 508;
const UVM_MAJOR: u64 = 509;
const CONTROL_MINOR: u32 = 255;
const FIRST_RENDER_MINOR: u32 = 128;

/// The kernel's side of one driver root.
pub struct Kernel {
    /// The directory that holds `dev`, `proc` and `sys`.
    root: PathBuf,
}

impl Kernel {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into() }
    }

    /// Leaves the state of a headless host that has just started. The module `nvidia` is loaded,
    /// but `nvidia-uvm` is not, and nothing has made NVIDIA's device nodes.
    pub fn boot(&self, version: &str, gpus: &[Gpu]) -> Result<()> {
        self.unload();
        self.write(LOG, "")?;
        self.write("sys/module/nvidia/version", &format!("{version}\n"))?;
        // The simulated limits need no real cgroup v2, so every host counts as having it.
        self.write("sys/fs/cgroup/cgroup.controllers", "dmem\n")?;
        let mut mig_minors = String::new();
        for (position, gpu) in gpus.iter().enumerate() {
            self.add_gpu(position, gpu)?;
            for instance in &gpu.instances {
                let [gi_minor, ci_minor] = instance.capabilities(gpu.minor);
                let instance_path = format!("gpu{}/gi{}", gpu.minor, instance.id);
                writeln!(mig_minors, "{instance_path}/access {gi_minor}")?;
                writeln!(mig_minors, "{instance_path}/ci0/access {ci_minor}")?;
            }
        }
        self.write("proc/driver/nvidia-caps/mig-minors", &mig_minors)?;
        self.write("proc/devices", &list_majors(""))
    }

    /// Adds the line that NVIDIA's module writes for an XID, in the form of `/dev/kmsg`.
    pub fn log_xid(&self, gpu: usize, xid: u64) -> Result<()> {
        let micros = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_micros();
        let bus = pci_bus(gpu);
        let line =
            format!("4,0,{micros},-;NVRM: Xid (PCI:0000:{bus:02x}:00): {xid}, pid=1, name=sim\n");
        let earlier = fs::read_to_string(self.root.join(LOG))?;
        self.write(LOG, &(earlier + &line))
    }

    pub fn load_uvm(&self) -> Result<()> {
        self.write(
            "proc/devices",
            &list_majors(&format!("{UVM_MAJOR} nvidia-uvm\n")),
        )
    }

    /// Leaves the state of a host on which CUDA has been used.
    pub fn load(&self, version: &str, gpus: &[Gpu]) -> Result<()> {
        self.boot(version, gpus)?;
        self.load_uvm()?;
        self.create_device_node("nvidiactl", GPU_MAJOR, CONTROL_MINOR, 0o666)?;
        self.create_device_node("nvidia-uvm", UVM_MAJOR, 0, 0o666)?;
        for gpu in gpus {
            self.create_device_node(&format!("nvidia{}", gpu.minor), GPU_MAJOR, gpu.minor, 0o666)?;
            for minor in gpu
                .instances
                .iter()
                .flat_map(|instance| instance.capabilities(gpu.minor))
            {
                let name = format!("nvidia-caps/nvidia-cap{minor}");
                self.create_device_node(&name, CAPABILITY_MAJOR, minor, 0o666)?;
            }
        }
        Ok(())
    }

    /// `proc` goes first, so that Tranche's driver does not make the device nodes again. The
    /// directory `dev` stays, because the driver would otherwise turn to the host's.
    pub fn unload(&self) {
        for dir in ["proc", "sys"] {
            let _ = fs::remove_dir_all(self.root.join(dir));
        }
        for entry in fs::read_dir(self.root.join("dev"))
            .into_iter()
            .flatten()
            .flatten()
        {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }

    /// The DRM nodes are there from the start, because udev makes them.
    fn add_gpu(&self, position: usize, gpu: &Gpu) -> Result<()> {
        let bus_id = format!("0000:{:02x}:00.0", pci_bus(position));
        let information = format!(
            "Model: \t\t {}\nBus Location: \t {bus_id}\nDevice Minor: \t {}\n",
            gpu.name, gpu.minor
        );
        self.write(
            &format!("proc/driver/nvidia/gpus/{bus_id}/information"),
            &information,
        )?;
        let numa_node = gpu.topology.numa_node.map_or(-1, i64::from);
        self.write(
            &format!("sys/bus/pci/devices/{bus_id}/numa_node"),
            &format!("{numa_node}\n"),
        )?;
        for (kind, minor) in [
            ("card", gpu.minor),
            ("renderD", FIRST_RENDER_MINOR + gpu.minor),
        ] {
            let path = format!("sys/bus/pci/devices/{bus_id}/drm/{kind}{minor}/dev");
            self.write(&path, &format!("{DRM_MAJOR}:{minor}\n"))?;
            // As on a real host, only root and one group may open these.
            self.create_device_node(&format!("dri/{kind}{minor}"), DRM_MAJOR, minor, 0o660)?;
        }
        Ok(())
    }

    fn write(&self, path: &str, content: &str) -> Result<()> {
        self.create(path, |path| fs::write(path, content))
    }

    fn create_device_node(&self, name: &str, major: u64, minor: u32, mode: u32) -> Result<()> {
        self.create(&format!("dev/{name}"), |path| {
            mknod(
                path,
                SFlag::S_IFCHR,
                Mode::empty(),
                makedev(major, minor.into()),
            )?;
            fs::set_permissions(path, fs::Permissions::from_mode(mode))
        })
    }

    fn create(&self, path: &str, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let path = self.root.join(path);
        let context = || format!("creating {}", path.display());
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent).with_context(context)?;
        }
        make(&path).with_context(context)
    }
}

/// The text of `/proc/devices`.
fn list_majors(more: &str) -> String {
    format!(
        "Character devices:\n{GPU_MAJOR} nvidia\n{GPU_MAJOR} nvidiactl\n{DRM_MAJOR} \
         drm\n{CAPABILITY_MAJOR} nvidia-caps\n{more}"
    )
}
