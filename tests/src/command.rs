//! This module runs a command to its end, and checks what it printed.

use std::{fs, process::Command};

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Status};
use kube::{Api, api::AttachParams};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt};

/// The exit code, standard output and standard error of a command that has ended.
#[derive(Debug)]
pub struct CommandOutput {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl CommandOutput {
    /// Runs `command` with `input` as its standard input.
    pub fn of(command: &mut Command, input: &str) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, input).unwrap();
        let output = command
            .stdin(file.reopen().unwrap())
            .output()
            .unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self {
            code: output.status.code(),
            out: String::from_utf8_lossy(&output.stdout).into(),
            err: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    /// Asserts that the command succeeded, and returns its standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.out, self.err);
        self.out
    }

    /// Asserts that the command failed, and returns everything that it printed.
    #[track_caller]
    pub fn failed(self) -> String {
        assert_ne!(self.code, Some(0), "{}{}", self.out, self.err);
        self.out + &self.err
    }

    /// Parses the standard output, whatever the exit code is.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// Runs a command in a container. Starting `kubectl exec` would cost more than most commands do.
pub(crate) async fn exec(
    pods: Api<Pod>,
    name: String,
    container: String,
    words: [String; 3],
) -> CommandOutput {
    let parameters = AttachParams::default().container(container);
    let mut process = match pods.exec(&name, words, &parameters).await {
        Ok(process) => process,
        Err(error) => {
            return CommandOutput {
                code: None,
                out: String::new(),
                err: error.to_string(),
            };
        }
    };
    let (out, mut err, status) = tokio::join!(
        read_text(process.stdout().unwrap()),
        read_text(process.stderr().unwrap()),
        process.take_status().unwrap()
    );
    err.extend(status.as_ref().and_then(|status| status.message.clone()));
    let code = status.and_then(exit_code);
    CommandOutput { code, out, err }
}

async fn read_text(mut stream: impl AsyncRead + Unpin) -> String {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await.unwrap();
    String::from_utf8_lossy(&bytes).into()
}

fn exit_code(status: Status) -> Option<i32> {
    if status.status? == "Success" {
        return Some(0);
    }
    let mut causes = status.details?.causes?.into_iter();
    let cause = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"))?;
    cause.message?.parse().ok()
}

/// Asserts that `text` contains `part`, and shows all of the text if it does not.
#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
