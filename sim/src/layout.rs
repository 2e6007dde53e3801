//! Creates and removes the files of NVIDIA's packages in a simulated driver root, each where the
//! chosen platform has it.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::version;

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
const TOOLS: [&str; 4] = [
    "nvidia-smi",
    "nvidia-modprobe",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
];
/// Through these, Vulkan and OpenCL find NVIDIA's libraries. The simulated ones are empty.
const ICD_FILES: [&str; 2] = [
    "usr/share/vulkan/icd.d/nvidia_icd.json",
    "etc/OpenCL/vendors/nvidia.icd",
];

/// The files of one driver root. It remembers what it has created, so that it can remove it again.
pub struct Installation {
    /// The root that holds `dev` and `run`.
    pub system: PathBuf,
    root: PathBuf,
    /// The directory that holds `usr` and `etc`.
    base: PathBuf,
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
            base,
            created: Vec::new(),
        })
    }

    /// Replaces whatever was installed. NVML comes last, so that Tranche's driver finds all the
    /// other files once it has found NVML.
    pub fn install(&mut self, version: &str) -> Result<()> {
        self.uninstall();
        self.create(self.root.join(SIMULATED_MARKER), |path| fs::write(path, ""))?;
        for file in ICD_FILES {
            self.create(self.base.join(file), |path| fs::write(path, ""))?;
        }
        let graphics_library = self
            .libraries
            .join(format!("libnvidia-glcore.so.{version}"));
        self.create(graphics_library, |path| fs::write(path, ""))?;
        let program = std::env::current_exe()?;
        for tool in TOOLS {
            self.create(self.programs.join(tool), |path| {
                copy_file(&program, path, version)
            })?;
        }
        let library = program.with_file_name("libtranche_sim.so");
        for name in ["libcuda", "libnvidia-ml"] {
            let versioned = format!("{name}.so.{version}");
            self.create(self.libraries.join(&versioned), |path| {
                copy_file(&library, path, version)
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
fn copy_file(from: &Path, to: &Path, driver_version: &str) -> io::Result<()> {
    fs::copy(from, to)?;
    version::stamp(to, driver_version)
}
