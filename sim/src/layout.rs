//! Lays out the simulated driver's files as a platform would.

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

/// Tells the driver to mark this root's devices as simulated.
const MARKER: &str = ".simulated";
const TOOLS: [&str; 3] = [
    "nvidia-smi",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
];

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
        let (root, libraries, programs) = match layout {
            Layout::Ubuntu => ("", multiarch, "usr/bin"),
            Layout::Debian => ("", format!("{multiarch}/nvidia/current"), "usr/bin"),
            Layout::Al2023 => ("", "usr/lib64".into(), "usr/bin"),
            Layout::GpuOperator => ("run/nvidia/driver", multiarch, "usr/bin"),
            Layout::GkeCos => ("home/kubernetes/bin/nvidia", "lib64".into(), "bin"),
            Layout::GkeUbuntu => ("opt/nvidia", "lib64".into(), "bin"),
            Layout::Talos => ("", "usr/local/glibc/usr/lib".into(), "usr/local/bin"),
            Layout::Bottlerocket => ("", "usr/lib/nvidia/tesla".into(), "usr/bin"),
        };
        let root = host.join(root);
        fs::create_dir_all(&root).with_context(|| format!("creating {}", root.display()))?;
        let mut base = root.clone();
        if matches!(layout, Layout::Bottlerocket) {
            // An absolute link, which only makes sense inside the root.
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

    /// NVML comes last, so that a driver that finds it finds the rest.
    pub fn install(&mut self, version: &str, gpus: &[Gpu]) -> Result<()> {
        self.uninstall();
        self.create(self.root.join(MARKER), |path| fs::write(path, ""))?;
        self.device_nodes(gpus)?;
        let program = std::env::current_exe()?;
        for tool in TOOLS {
            self.create(self.programs.join(tool), |path| place(&program, path))?;
        }
        let library = program.with_file_name("libtranche_sim.so");
        for name in ["libcuda", "libnvidia-ml"] {
            let versioned = format!("{name}.so.{version}");
            self.create(self.libraries.join(&versioned), |path| {
                place(&library, path)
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

    fn device_nodes(&mut self, gpus: &[Gpu]) -> Result<()> {
        let mut nodes = vec![
            ("nvidiactl".to_owned(), 195, 255),
            ("nvidia-uvm".into(), 509, 0),
        ];
        let mut minors = String::new();
        for gpu in gpus {
            nodes.push((format!("nvidia{}", gpu.minor), 195, gpu.minor));
            for instance in &gpu.instances {
                let [gi, ci] = instance.capabilities(gpu.minor);
                writeln!(
                    minors,
                    "gpu{0}/gi{1}/access {gi}\ngpu{0}/gi{1}/ci0/access {ci}",
                    gpu.minor, instance.id
                )?;
                nodes.extend(
                    [gi, ci].map(|minor| (format!("nvidia-caps/nvidia-cap{minor}"), 508, minor)),
                );
            }
        }
        for (name, major, minor) in nodes {
            self.create(self.system.join("dev").join(name), |path| {
                mknod(
                    path,
                    SFlag::S_IFCHR,
                    Mode::empty(),
                    makedev(major, minor.into()),
                )?;
                fs::set_permissions(path, fs::Permissions::from_mode(0o666))
            })?;
        }
        self.create(
            self.system.join("proc/driver/nvidia-caps/mig-minors"),
            |path| fs::write(path, &minors),
        )
    }

    fn create(&mut self, path: PathBuf, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| make(&path))
            .with_context(|| format!("creating {}", path.display()))?;
        self.created.push(path);
        Ok(())
    }
}

/// A copy, not a link: the loader would take two links to one file for one library.
fn place(from: &Path, to: &Path) -> io::Result<()> {
    fs::copy(from, to).map(drop)
}
