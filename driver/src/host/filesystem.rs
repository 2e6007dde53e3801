//! The host's file system, which the driver's container sees under a mount point.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use super::files;

/// Linux follows no more links than this in one path either.
const MAX_LINKS: u32 = 40;
const PCI_DEVICES: &str = "/sys/bus/pci/devices";
const NVIDIA_VENDOR_ID: &str = "0x10de";
const DISPLAY_CONTROLLER_CLASS: &str = "0x03";

/// The directory where this process sees the host's `/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host(pub PathBuf);

impl Host {
    /// Turns a path of the host into the path under which this process can open it.
    pub fn local(&self, host_path: &Path) -> PathBuf {
        self.0
            .join(host_path.strip_prefix("/").unwrap_or(host_path))
    }

    /// The driver's container has the host's `/` mounted read-only. The root of the host's first
    /// process is the same directory, and can be written to.
    pub(crate) fn writable(&self) -> Self {
        let of_init = Path::new("/proc/1/root/");
        let identity = |dir| fs::metadata(dir).ok().map(|dir| (dir.dev(), dir.ino()));
        if identity(of_init) == identity(&self.0) {
            Self(of_init.into())
        } else {
            self.clone()
        }
    }

    /// Returns the host path of `path` under `root`, if it exists. Links are followed as if `root`
    /// were `/`, because a driver root can be a container's file system with absolute links.
    pub(crate) fn resolve(&self, root: &Path, path: &Path) -> Option<PathBuf> {
        let mut remaining = components_last_first(path);
        let mut resolved = root.to_owned();
        let mut links = 0;
        while let Some(next) = remaining.pop() {
            match next.components().next()? {
                Component::RootDir => resolved = root.into(),
                Component::ParentDir if resolved != root => {
                    resolved.pop();
                }
                Component::Normal(name) => match fs::read_link(self.local(&resolved.join(name))) {
                    Ok(_) if links == MAX_LINKS => return None,
                    Ok(target) => {
                        links += 1;
                        remaining.extend(components_last_first(&target));
                    }
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound => return None,
                    Err(_) => resolved.push(name),
                },
                _ => {}
            }
        }
        self.local(&resolved).exists().then_some(resolved)
    }

    /// Returns the PCIe root complex of a device, such as `pci0000:00`.
    pub fn pcie_root(&self, bus_id: &str) -> Option<String> {
        let link = self.local(Path::new(PCI_DEVICES)).join(bus_id);
        let target = fs::read_link(link).ok()?;
        let mut components = target.iter().filter_map(|component| component.to_str());
        components
            .find(|name| name.starts_with("pci"))
            .map(Into::into)
    }

    /// Looks on the PCI bus, so it works without NVIDIA's driver.
    pub fn has_nvidia_card(&self) -> bool {
        let dir = self.local(Path::new(PCI_DEVICES));
        files::names(&dir).unwrap_or_default().iter().any(|device| {
            let read = |file| fs::read_to_string(dir.join(device).join(file)).unwrap_or_default();
            read("vendor").trim() == NVIDIA_VENDOR_ID
                && read("class").starts_with(DISPLAY_CONTROLLER_CLASS)
        })
    }
}

fn components_last_first(path: &Path) -> Vec<PathBuf> {
    path.iter().rev().map(PathBuf::from).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_never_lead_out_of_the_root() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().join("root");
        fs::create_dir_all(root.join("etc")).unwrap();
        fs::write(root.join("etc/passwd"), "").unwrap();
        symlink("/etc/passwd", root.join("absolute")).unwrap();
        symlink("../../../etc/passwd", root.join("relative")).unwrap();
        symlink("loop", root.join("loop")).unwrap();

        let resolve = |name| Host(dir.path().into()).resolve(Path::new("/root"), Path::new(name));
        assert_eq!(resolve("absolute"), Some("/root/etc/passwd".into()));
        assert_eq!(resolve("relative"), Some("/root/etc/passwd".into()));
        assert_eq!(resolve("loop"), None);
        assert_eq!(resolve("missing"), None);
    }

    #[test]
    fn the_pcie_root_comes_from_sysfs() {
        let dir = tempfile::tempdir().unwrap();
        let devices = dir.path().join("sys/bus/pci/devices");
        fs::create_dir_all(&devices).unwrap();
        let target = "../../../devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0";
        symlink(target, devices.join("0000:3b:00.0")).unwrap();

        let root = Host(dir.path().into()).pcie_root("0000:3b:00.0");
        assert_eq!(root.as_deref(), Some("pci0000:3a"));
    }
}
