//! Reads `/proc/<pid>/cgroup` and `/proc/<pid>/stat`. No I/O.

/// The path in each hierarchy, with that hierarchy's controllers.
fn paths(file: &str) -> impl Iterator<Item = (&str, &str)> {
    file.lines()
        .filter_map(|line| line.split_once(':')?.1.split_once(':'))
}

/// The container IDs in the path, outermost first. A tenant can name cgroups only below its own.
pub fn container_ids(file: &str) -> impl Iterator<Item = &str> {
    let words = own_path(file)
        .unwrap_or_default()
        .split(|c: char| !c.is_ascii_alphanumeric());
    words.filter(|word| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// The cgroup v2 path, or else the memory controller's. `None` in the root.
pub fn own_path(file: &str) -> Option<&str> {
    let find = |controller| {
        paths(file)
            .find(|(names, path)| names.split(',').any(|name| name == controller) && *path != "/")
    };
    find("").or_else(|| find("memory")).map(|(_, path)| path)
}

/// With the PID, this names a process for good. The command before it may hold spaces and brackets.
pub fn start_time(stat: &str) -> Option<u64> {
    stat.rsplit_once(')')?
        .1
        .split_whitespace()
        .nth(19)?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_runtimes_layout_gives_the_container() {
        let id = "ab".repeat(32);
        for file in [
            format!("0::/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-{id}.scope\n"),
            format!("0::/../../kubepods-besteffort-pod1.slice/crio-{id}.scope/container\n"),
            format!("5:cpu,cpuacct:/\n4:memory:/kubepods/burstable/pod1-2/{id}\n0::/\n"),
            format!(
                "0::/system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:{id}\n"
            ),
        ] {
            assert_eq!(container_ids(&file).collect::<Vec<_>>(), [&id], "{file}");
        }
        assert_eq!(container_ids("0::/user.slice/session-2.scope\n").count(), 0);
    }

    #[test]
    fn a_command_cannot_forge_the_start_time() {
        assert_eq!(
            start_time("7 (a) S 1 2 3) S 1 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 4242 0 0"),
            Some(4242)
        );
    }
}
