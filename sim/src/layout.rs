//! Creates and removes the files of a simulated driver root: the libraries, tools and device nodes,
//! each where the chosen platform has it.

use std::{
    fmt::Write,
    fs, io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use crate::hardware::Gpu;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Layout {
    Ubuntu,
    Debian,
    Al2023,
    GpuOperator,
    GkeCos,
    GkeUbuntu,
    Talos,
    Bottlerocket,
}

/// This file tells Tranche's driver to mark the root's devices as simulated.
const SIMULATED_MARKER: &str = ".simulated";
const TOOLS: [&str; 3] = [
    "nvidia-smi",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
];

const GPU_MAJOR: u64 = 195;
const CAPABILITY_MAJOR: u64 = 508;
const UVM_MAJOR: u64 = 509;
const CONTROL_MINOR: u32 = 255;

/// The files of one driver root. It remembers what it has created, so that it can remove it again.
pub struct Installation {
    /// The root that holds `dev` and `run`.
    pub system: PathBuf,
    root: PathBuf,
    libraries: PathBuf,
    programs: PathBuf,
    created: Vec<PathBuf>,
}

impl Installation {
    pub fn new(host: &Path, layout: Layout) -> Result<Self> {
        let arch = std::env::consts::ARCH;
        let multiarch = format!("usr/lib/{arch}-linux-gnu");
        let sysroot = format!("{arch}-bottlerocket-linux-gnu/sys-root");
        let root = host.join(match layout {
            Layout::GpuOperator => "run/nvidia/driver",
            Layout::GkeCos => "home/kubernetes/bin/nvidia",
            Layout::GkeUbuntu => "opt/nvidia",
            _ => "",
        });
        let libraries = match layout {
            Layout::Ubuntu | Layout::GpuOperator => multiarch,
            Layout::Debian => format!("{multiarch}/nvidia/current"),
            Layout::Al2023 => "usr/lib64".into(),
            Layout::GkeCos | Layout::GkeUbuntu => "lib64".into(),
            Layout::Talos => "usr/local/glibc/usr/lib".into(),
            Layout::Bottlerocket => "usr/lib/nvidia/tesla".into(),
        };
        let programs = match layout {
            Layout::GkeCos | Layout::GkeUbuntu => "bin",
            Layout::Talos => "usr/local/bin",
            _ => "usr/bin",
        };
        fs::create_dir_all(&root).with_context(|| format!("creating {}", root.display()))?;
        let mut base = root.clone();
        if matches!(layout, Layout::Bottlerocket) {
            // Bottlerocket's `usr` is an absolute link, which resolves only inside the root.
            symlink(format!("/{sysroot}/usr"), root.join("usr"))?;
            base = root.join(sysroot);
        }
        let system = if matches!(layout, Layout::GpuOperator) {
            root.clone()
        } else {
            host.into()
        };
        Ok(Self {
            system,
            root,
            libraries: base.join(libraries),
            programs: base.join(programs),
            created: Vec::new(),
        })
    }

    /// Replaces whatever was installed. NVML comes last, so that Tranche's driver finds all the
    /// other files once it has found NVML.
    pub fn install(&mut self, version: &str, gpus: &[Gpu]) -> Result<()> {
        self.uninstall();
        self.create(self.root.join(SIMULATED_MARKER), |path| fs::write(path, ""))?;
        self.create_device_nodes(gpus)?;
        let program = std::env::current_exe()?;
        for tool in TOOLS {
            self.create(self.programs.join(tool), |path| copy_file(&program, path))?;
        }
        let library = program.with_file_name("libtranche_sim.so");
        for name in ["libcuda", "libnvidia-ml"] {
            let versioned = format!("{name}.so.{version}");
            self.create(self.libraries.join(&versioned), |path| {
                copy_file(&library, path)
            })?;
            self.create(self.libraries.join(format!("{name}.so.1")), |path| {
                symlink(&versioned, path)
            })?;
        }
        Ok(())
    }

    pub fn uninstall(&mut self) {
        for path in self.created.drain(..).rev() {
            let _ = fs::remove_file(path);
        }
    }

    fn create_device_nodes(&mut self, gpus: &[Gpu]) -> Result<()> {
        self.create_device_node("nvidiactl", GPU_MAJOR, CONTROL_MINOR)?;
        self.create_device_node("nvidia-uvm", UVM_MAJOR, 0)?;
        let mut mig_minors = String::new();
        for gpu in gpus {
            self.create_device_node(&format!("nvidia{}", gpu.minor), GPU_MAJOR, gpu.minor)?;
            for instance in &gpu.instances {
                let [gi_minor, ci_minor] = instance.capabilities(gpu.minor);
                let instance_path = format!("gpu{}/gi{}", gpu.minor, instance.id);
                writeln!(mig_minors, "{instance_path}/access {gi_minor}")?;
                writeln!(mig_minors, "{instance_path}/ci0/access {ci_minor}")?;
                for minor in [gi_minor, ci_minor] {
                    let name = format!("nvidia-caps/nvidia-cap{minor}");
                    self.create_device_node(&name, CAPABILITY_MAJOR, minor)?;
                }
            }
        }
        let path = self.system.join("proc/driver/nvidia-caps/mig-minors");
        self.create(path, |path| fs::write(path, &mig_minors))
    }

    fn create_device_node(&mut self, name: &str, major: u64, minor: u32) -> Result<()> {
        let device = makedev(major, minor.into());
        self.create(self.system.join("dev").join(name), |path| {
            mknod(path, SFlag::S_IFCHR, Mode::empty(), device)?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o666))
        })
    }

    /// Creates one file with `make`, and remembers it for [`Self::uninstall`].
    fn create(&mut self, path: PathBuf, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let context = || format!("creating {}", path.display());
        if let Some(parent) = path.parent() {
            fs::create_dir_all(parent).with_context(context)?;
        }
        make(&path).with_context(context)?;
        self.created.push(path);
        Ok(())
    }
}

/// Files are copied and not linked, because the loader would take two links to one file for one
/// library.
fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    fs::copy(from, to)?;
    Ok(())
}
