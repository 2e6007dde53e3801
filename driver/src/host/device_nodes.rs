//! Loads `nvidia-uvm` and makes NVIDIA's device nodes.
//!
//! NVIDIA's libraries do that on demand, but only on the host. So after a headless host has
//! started, nothing has done it, and no container could use a GPU.

use std::{
    collections::BTreeMap,
    fs::Permissions,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;
use nix::{
    libc::dev_t,
    sys::stat::{Mode, SFlag, makedev, mknod},
};

use super::{child, files, filesystem::Host, root::DriverRoot};

const UVM: &str = "nvidia-uvm";
const MODESET: &str = "nvidia-modeset";
const CONTROL: &str = "nvidiactl";
/// The device nodes that belong to no one GPU. A container gets those that the node has.
pub const COMMON_NODES: [&str; 4] = [CONTROL, UVM, "nvidia-uvm-tools", MODESET];
/// CUDA does not work without these.
pub const REQUIRED_NODES: [&str; 2] = [CONTROL, UVM];

/// The major numbers of the kernel's character devices, by the name of their driver.
struct Majors(BTreeMap<String, u64>);

impl Majors {
    /// `text` is that of `/proc/devices`.
    fn parse(text: &str) -> Self {
        let character_devices = text.lines().take_while(|line| !line.starts_with("Block"));
        let parse_line = |line: &str| {
            let (major, name) = line.trim().split_once(' ')?;
            Some((name.into(), major.parse().ok()?))
        };
        Self(character_devices.filter_map(parse_line).collect())
    }

    fn read(host: &Host, root: &DriverRoot) -> Self {
        Self::parse(
            &root
                .read_kernel_file(host, "proc/devices")
                .unwrap_or_default(),
        )
    }

    /// Returns the device number of a node, or `None` if its module is not loaded.
    fn number_of(&self, node: &str) -> Option<dev_t> {
        let major = |driver: &str| self.0.get(driver).copied();
        // Before version 550, the module registered this major under another name.
        let gpu_major = || major("nvidia").or(major("nvidia-frontend"));
        let (major, minor) = match node {
            CONTROL => (gpu_major()?, 255),
            MODESET => (gpu_major()?, 254),
            UVM => (major(UVM)?, 0),
            "nvidia-uvm-tools" => (major(UVM)?, 1),
            _ => match node.strip_prefix("nvidia-caps/nvidia-cap") {
                Some(minor) => (major("nvidia-caps")?, minor.parse().ok()?),
                None => (gpu_major()?, node.strip_prefix("nvidia")?.parse().ok()?),
            },
        };
        Some(makedev(major, minor))
    }
}

/// The owner and the mode that a new device node gets.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Access {
    uid: u32,
    gid: u32,
    mode: u32,
}

impl Access {
    const EVERYONE: Self = Self {
        uid: 0,
        gid: 0,
        mode: 0o666,
    };

    /// Follows the kernel module's parameters, as NVIDIA's own tools do. It returns `None` if they
    /// say that the administrator makes the node. `params` is `/proc/driver/nvidia/params`.
    fn for_node(node: &str, params: &str) -> Option<Self> {
        let param = |name: &str| {
            params.lines().find_map(|line| {
                line.strip_prefix(name)?
                    .strip_prefix(':')?
                    .trim()
                    .parse::<u32>()
                    .ok()
            })
        };
        if node.starts_with(UVM) {
            return Some(Self::EVERYONE);
        }
        if node.starts_with("nvidia-caps/") {
            return Some(Self {
                mode: 0o444,
                ..Self::EVERYONE
            });
        }
        (param("ModifyDeviceFiles") != Some(0)).then(|| Self {
            uid: param("DeviceFileUID").unwrap_or(0),
            gid: param("DeviceFileGID").unwrap_or(0),
            mode: param("DeviceFileMode").unwrap_or(Self::EVERYONE.mode),
        })
    }
}

/// Makes the common nodes and one for each GPU, first loading the modules if need be.
pub fn ensure_for_driver(host: &Host, root: &DriverRoot) -> Result<()> {
    let majors = Majors::read(host, root);
    // Some sandboxes have working nodes and list no module, so a missing line alone proves nothing.
    let lacks_node = !host.local(&root.dev.join(UVM)).exists();
    if majors.number_of(UVM).is_none() && (lacks_node || majors.number_of(CONTROL).is_some()) {
        load_modules(host, root).with_context(|| format!("{UVM} is not loaded"))?;
    }
    ensure(host, root, &nodes_of_driver(host, root))
}

/// Makes these nodes, whose names are relative to `/dev`.
pub fn ensure(host: &Host, root: &DriverRoot, nodes: &[String]) -> Result<()> {
    let majors = Majors::read(host, root);
    let params = root
        .read_kernel_file(host, "proc/driver/nvidia/params")
        .unwrap_or_default();
    let writable = host.writable();
    for node in nodes {
        let path = root.dev.join(node);
        let result = match majors.number_of(node).zip(Access::for_node(node, &params)) {
            Some((number, access)) => make_node(&writable.local(&path), number, access),
            None => Ok(()),
        };
        let is_optional =
            COMMON_NODES.contains(&node.as_str()) && !REQUIRED_NODES.contains(&node.as_str());
        if !is_optional {
            result.with_context(|| format!("{} cannot be made", path.display()))?;
            ensure!(
                host.local(&path).exists(),
                "{} is missing, and no loaded module owns it",
                path.display()
            );
        }
    }
    copy_to_own_container(host, root, nodes);
    Ok(())
}

/// A privileged container's `/dev` is a copy of the host's from when it started, and NVML and the
/// MPS server look there.
pub fn update_own_container(host: &Host, root: &DriverRoot) {
    copy_to_own_container(host, root, &nodes_of_driver(host, root));
}

fn copy_to_own_container(host: &Host, root: &DriverRoot, nodes: &[String]) {
    if host.0 == Path::new("/") {
        return;
    }
    for node in nodes {
        if let Some(number) = device_number(&host.local(&root.dev.join(node)))
            && let Err(error) = make_node(&Path::new("/dev").join(node), number, Access::EVERYONE)
        {
            tracing::warn!("making /dev/{node} in this container: {error:#}");
        }
    }
}

fn nodes_of_driver(host: &Host, root: &DriverRoot) -> Vec<String> {
    let of_gpus = root
        .gpu_minors(host)
        .into_iter()
        .map(|minor| format!("nvidia{minor}"));
    COMMON_NODES
        .map(String::from)
        .into_iter()
        .chain(of_gpus)
        .collect()
}

fn device_number(path: &Path) -> Option<dev_t> {
    let metadata = fs::metadata(path).ok()?;
    metadata
        .file_type()
        .is_char_device()
        .then(|| metadata.rdev())
}

/// A node with another number is replaced, because `nvidia-uvm` can get a new major when it is
/// loaded again. A node that is right keeps the owner and the mode that it has.
fn make_node(path: &Path, number: dev_t, access: Access) -> Result<()> {
    if device_number(path) == Some(number) {
        return Ok(());
    }
    if let Some(dir) = path.parent().filter(|dir| !dir.exists()) {
        fs::create_dir(dir)?;
    }
    // The node gets its name last, so that no crash leaves it with the wrong mode.
    let temporary = path.with_added_extension("tranche");
    files::remove(&temporary)?;
    mknod(&temporary, SFlag::S_IFCHR, Mode::empty(), number)?;
    chown(&temporary, Some(access.uid), Some(access.gid))?;
    fs::set_permissions(&temporary, Permissions::from_mode(access.mode))?;
    Ok(fs::rename(&temporary, path)?)
}

/// Only graphics need `nvidia-modeset`, and headless packages leave it out, so it may fail.
fn load_modules(host: &Host, root: &DriverRoot) -> Result<()> {
    let writable = host.writable();
    let in_root = |paths: &[&'static str]| {
        paths
            .iter()
            .map(|path| Path::new(*path))
            .find(|path| host.resolve(&root.path, path).is_some())
    };
    if let Some(modprobe) = in_root(&["/sbin/modprobe", "/usr/sbin/modprobe"]) {
        let load = |module| child::run_in_root(&writable.local(&root.path), modprobe, module);
        load(UVM)?;
        let _ = load(MODESET);
    } else if let Some(tool) = &root.modprobe {
        let load = |flag| child::run_in_root(&writable.0, tool, flag);
        load("-u")?;
        let _ = load("-m");
    } else {
        bail!(
            "{} has neither modprobe nor nvidia-modprobe",
            root.path.display()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_has_a_number_only_while_its_module_is_loaded() {
        let majors = Majors::parse(
            "Character devices:\n  1 mem\n195 nvidia-frontend\n238 nvidia-caps\n\nBlock \
             devices:\n  7 nvidia-uvm\n",
        );
        for (node, expected) in [
            ("nvidiactl", Some(makedev(195, 255))),
            ("nvidia3", Some(makedev(195, 3))),
            ("nvidia-caps/nvidia-cap21", Some(makedev(238, 21))),
            ("nvidia-uvm", None),
            ("dri/card0", None),
        ] {
            assert_eq!(majors.number_of(node), expected, "{node}");
        }
    }

    #[test]
    fn a_node_from_before_the_module_was_reloaded_is_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("nvidia-uvm");
        for major in [509, 510] {
            make_node(&path, makedev(major, 0), Access::EVERYONE).unwrap();
            assert_eq!(device_number(&path), Some(makedev(major, 0)));
        }
    }

    #[test]
    fn a_host_that_restricts_its_gpus_keeps_them_restricted() {
        let restricted =
            "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 44\nDeviceFileMode: 432\n";
        for (node, params, expected) in [
            ("nvidia0", "", Some(Access::EVERYONE)),
            (
                "nvidia0",
                restricted,
                Some(Access {
                    uid: 0,
                    gid: 44,
                    mode: 0o660,
                }),
            ),
            ("nvidia-uvm", restricted, Some(Access::EVERYONE)),
            ("nvidiactl", "ModifyDeviceFiles: 0\n", None),
        ] {
            assert_eq!(Access::for_node(node, params), expected, "{node}");
        }
    }
}
