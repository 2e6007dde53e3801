//! The command line of `nvidia-cuda-mps-control`. With `-f` the program is the control daemon.
//! Otherwise it sends commands to the daemon and prints the replies.

use std::{
    io::{self, BufRead},
    process::{self, ExitCode},
};

use tranche_api::device::Version;

use super::{
    control,
    daemon::Options,
    packets::Socket,
    protocol::{CONTROL_TOOL, Command, introduce, pipe_directory},
};
use crate::wire::{Node, Request, Root};

/// Runs `nvidia-cuda-mps-control`. Its options depend on the version of the simulated driver.
pub fn run(arguments: &[String]) -> ExitCode {
    let root = Root::own();
    let branch = root.as_ref().map_or(0, driver_branch);
    let words: Vec<&str> = arguments.iter().map(String::as_str).collect();
    if let ["-f", flags @ ..] = &words[..] {
        if let Some(root) = root
            && let Some(options) = parse_daemon_flags(flags, branch)
        {
            return control::run(root, options);
        }
        if branch >= 555 {
            println!("Usage: nvidia-cuda-mps-control [-d | -f]");
            return ExitCode::FAILURE;
        }
    }
    if !arguments.is_empty() && branch >= 615 {
        return send_commands([Command::Arguments(arguments.to_vec())]);
    }
    let lines = io::stdin().lock().lines().map_while(Result::ok);
    send_commands(lines.map(Command::Line))
}

/// The first number of the driver's version, or 0 if the simulator does not answer.
fn driver_branch(root: &Root) -> u32 {
    match root.call::<Node>(&Request::Node) {
        Ok(node) => Version::lenient(&node.driver).major(),
        Err(_) => 0,
    }
}

/// Returns `None` if a flag does not exist in this branch of the driver.
fn parse_daemon_flags(flags: &[&str], branch: u32) -> Option<Options> {
    let mut options = Options::default();
    let mut flags = flags.iter().copied();
    while let Some(flag) = flags.next() {
        match flag {
            "-multiuser-server" if branch >= 555 => options.multi_user = true,
            "-M" if branch >= 570 => options.multi_user = true,
            "-m" if branch >= 615 => options.multi_user = true,
            "-p" if branch >= 615 => match flags.next()? {
                "2" => options.v3 = false,
                "3" => options.v3 = true,
                _ => return None,
            },
            _ => return None,
        }
    }
    Some(options)
}

fn send_commands(commands: impl IntoIterator<Item = Command>) -> ExitCode {
    let pipe = pipe_directory();
    let socket = Socket::connect(&pipe.join("control_privileged"))
        .or_else(|_| Socket::connect(&pipe.join("control")));
    let Ok(socket) = socket else {
        eprint!("Cannot find MPS control daemon process");
        return ExitCode::FAILURE;
    };
    let talk = || {
        introduce(&socket, CONTROL_TOOL)?;
        for command in commands {
            socket.send_json(&command)?;
            let (output, status): (String, u8) = socket.receive_json()?;
            print!("{output}");
            if status != 0 {
                return Ok(status);
            }
        }
        io::Result::Ok(0)
    };
    // A real tool that the daemon has dropped prints nothing, and often exits with 0 all the same.
    let when_dropped = u8::from(process::id().is_multiple_of(2));
    talk().unwrap_or(when_dropped).into()
}
