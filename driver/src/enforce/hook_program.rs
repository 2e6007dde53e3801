//! Copies the driver's own program to the host, where the container runtime can call it as a hook.
//! Its loader and its libraries go with it, because the host may have no glibc.

use std::{
    collections::BTreeMap,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use anyhow::{Context, Result, ensure};
use fs_err as fs;
use procfs::process::{MMapPath, Process};

use crate::host::paths::Paths;

const PROGRAM: &str = "tranche-driver";
const LOADER: &str = "ld.so";
/// NVML links to these parts of glibc, and this program may not.
const NVML_DEPENDENCIES: [&str; 4] = ["libpthread.so.0", "libm.so.6", "libdl.so.2", "librt.so.1"];

pub struct HookProgram {
    paths: Paths,
    /// The program is installed when the first share needs it.
    command: OnceLock<Result<Vec<String>>>,
}

impl HookProgram {
    pub fn new(paths: Paths) -> Self {
        Self {
            paths,
            command: OnceLock::new(),
        }
    }

    /// Returns the command line that runs a subcommand on the host, or the reason why none does.
    pub fn command(&self, subcommand: &str) -> Result<Vec<String>, String> {
        match self.command.get_or_init(|| install(&self.paths)) {
            Ok(program) => {
                let run_dir = format!("--run-dir={}", self.paths.run_dir.display());
                Ok([program, &[subcommand.into(), run_dir][..]].concat())
            }
            Err(error) => Err(format!("the hook cannot be installed: {error:#}")),
        }
    }
}

fn install(paths: &Paths) -> Result<Vec<String>> {
    // All releases use the same directory, because a CDI spec can outlive the driver that wrote it.
    let dir = paths.plugin_dir().join("hook");
    fs::create_dir_all(&dir)?;
    for (name, source) in own_files()? {
        copy_if_changed(&source, &dir.join(name))?;
    }

    let text = |path: &Path| path.to_string_lossy().into_owned();
    let command = vec![
        text(&dir.join(LOADER)),
        "--library-path".into(),
        text(&dir),
        text(&dir.join(PROGRAM)),
    ];
    // A hook that cannot run, as on a noexec mount, would keep every container from starting.
    let output = Command::new(&command[0])
        .args(&command[1..])
        .arg("--version")
        .output();
    ensure!(
        output.is_ok_and(|output| output.status.success()),
        "programs in {} cannot be run",
        dir.display()
    );
    Ok(command)
}

/// Finds the files to copy, by the name that each gets on the host.
fn own_files() -> Result<BTreeMap<&'static str, PathBuf>> {
    let maps = Process::myself()?.maps()?;
    let find_mapped = |prefix: &str| {
        maps.iter().find_map(|map| match &map.pathname {
            MMapPath::Path(path) if path.file_name()?.to_str()?.starts_with(prefix) => {
                Some(path.clone())
            }
            _ => None,
        })
    };
    let loader = find_mapped("ld-linux").context("cannot find this program's loader")?;
    let libc = find_mapped("libc.so").context("cannot find this program's libc")?;

    let mut files = BTreeMap::new();
    files.insert(PROGRAM, std::env::current_exe()?);
    files.insert(LOADER, loader);
    files.extend(NVML_DEPENDENCIES.map(|name| (name, libc.with_file_name(name))));
    files.insert("libc.so.6", libc);
    if let Some(libgcc) = find_mapped("libgcc_s") {
        files.insert("libgcc_s.so.1", libgcc);
    }
    Ok(files)
}

/// Replaces the target in one step, because the runtime may be running it.
fn copy_if_changed(source: &Path, target: &Path) -> Result<()> {
    let original = fs::metadata(source)?;
    let is_same =
        |copy: std::fs::Metadata| copy.len() == original.len() && copy.mtime() == original.mtime();
    if fs::metadata(target).is_ok_and(is_same) {
        return Ok(());
    }
    let dir = target.parent().context("no directory")?;
    let temporary = tempfile::NamedTempFile::new_in(dir)?.into_temp_path();
    fs::copy(source, &temporary)?;
    std::fs::File::open(&temporary)?.set_modified(original.modified()?)?;
    temporary.persist(target)?;
    Ok(())
}
