//! The driver's side of a share's files. [`tranche_shim::format`] describes them.
//!
//! Tenants can write to two of them. So the driver never maps those, and what it reads there
//! can get a tenant no more than its limit.

use std::{
    fs::Permissions,
    io,
    mem::offset_of,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use fs_err::{self as fs, File, os::unix::fs::FileExt};
use nix::{
    fcntl::{FcntlArg, fcntl},
    libc,
};
use tranche_shim::format::{
    self, ACTIVITY_SUFFIX, LIMIT_SUFFIX, Limit, SLOTS, USAGE_SUFFIX, liveness_byte,
};

use crate::host::files;

pub type Slot = format::Slot<u64>;
type Usage = format::Usage<u64>;

const WORD: usize = size_of::<u64>();

#[derive(Clone)]
pub struct ShareFiles {
    pub limit: PathBuf,
    pub usage: PathBuf,
    pub activity: PathBuf,
}

/// The fields of these names in [`format::Usage`].
#[derive(Clone, Copy)]
pub struct Header {
    pub allowance: u64,
    pub asked: u64,
    pub answered: u64,
    pub overdrawn: u64,
}

impl Header {
    pub fn read(usage: &File) -> io::Result<Self> {
        let [
            allowance,
            asked,
            answered,
            _available,
            _left_behind,
            overdrawn,
        ] = read_words(usage, offset_of!(Usage, allowance) as u64)?;
        Ok(Self {
            allowance,
            asked,
            answered,
            overdrawn,
        })
    }

    pub fn has_question(self) -> bool {
        self.asked != self.answered
    }
}

fn slot_offset(index: usize) -> u64 {
    (offset_of!(Usage, slots) + index * size_of::<Slot>()) as u64
}

pub(super) fn read_words<const N: usize>(file: &File, offset: u64) -> io::Result<[u64; N]> {
    let mut words = [[0; WORD]; N];
    file.read_exact_at(words.as_flattened_mut(), offset)?;
    Ok(words.map(u64::from_ne_bytes))
}

fn read_slot(file: &File, index: usize) -> io::Result<Slot> {
    let [
        allocated,
        contexts,
        generation,
        measured,
        changes,
        pid,
        pid_namespace,
        wanted,
    ] = read_words(file, slot_offset(index))?;
    Ok(Slot {
        allocated,
        contexts,
        generation,
        measured,
        changes,
        pid,
        pid_namespace,
        wanted,
    })
}

/// A process locks one byte of the file for as long as it has a slot.
fn is_live(file: &File, index: usize) -> io::Result<bool> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: 0,
        l_start: liveness_byte(index),
        l_len: 1,
        l_pid: 0,
    };
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock))?;
    Ok(lock.l_type != libc::F_UNLCK as i16)
}

impl ShareFiles {
    pub fn new(dir: &Path, name: &str) -> Self {
        Self {
            limit: dir.join(format!("{name}{LIMIT_SUFFIX}")),
            usage: dir.join(format!("{name}{USAGE_SUFFIX}")),
            activity: dir.join(format!("{name}{ACTIVITY_SUFFIX}")),
        }
    }

    /// Keeps the counts that are there, since containers may be adding to them.
    pub fn create(&self, limit: &Limit) -> io::Result<()> {
        files::write(&self.limit, limit.encode().as_bytes())?;
        // A container can run as any UID.
        fs::set_permissions(&self.limit, Permissions::from_mode(0o644))?;
        let mut options = fs::OpenOptions::new();
        options.write(true).create(true).truncate(false);
        for (path, size) in [
            (&self.usage, size_of::<Usage>()),
            (&self.activity, size_of::<format::Activity<u64>>()),
        ] {
            let file = options.open(path)?;
            file.set_len(size as u64)?;
            file.set_permissions(Permissions::from_mode(0o666))?;
        }
        Ok(())
    }

    /// Lists the slots of running processes, each with its index.
    pub fn live_slots(&self) -> io::Result<Vec<(usize, Slot)>> {
        let file = File::open(&self.usage)?;
        let [taken] = read_words(&file, offset_of!(Usage, slots_taken) as u64)?;
        let mut slots = Vec::new();
        for index in (0..SLOTS).take(taken as usize) {
            if is_live(&file, index)? {
                slots.push((index, read_slot(&file, index)?));
            }
        }
        Ok(slots)
    }

    fn write_word(&self, offset: u64, value: u64) -> io::Result<()> {
        let file = fs::OpenOptions::new().write(true).open(&self.usage)?;
        file.write_all_at(&value.to_ne_bytes(), offset)
    }

    pub fn set_measured(&self, index: usize, measured: u64) -> io::Result<()> {
        self.write_word(
            slot_offset(index) + offset_of!(Slot, measured) as u64,
            measured,
        )
    }

    pub fn header(&self) -> io::Result<Header> {
        Header::read(&File::open(&self.usage)?)
    }

    pub fn set_overdrawn(&self, bytes: u64) -> io::Result<()> {
        self.write_word(offset_of!(Usage, overdrawn) as u64, bytes)
    }

    pub fn set_left_behind(&self, bytes: u64) -> io::Result<()> {
        self.write_word(offset_of!(Usage, left_behind) as u64, bytes)
    }

    pub fn set_allowance(&self, bytes: u64) -> io::Result<()> {
        self.write_word(offset_of!(Usage, allowance) as u64, bytes)
    }

    pub fn set_available(&self, bytes: u64) -> io::Result<()> {
        self.write_word(offset_of!(Usage, available) as u64, bytes)
    }

    pub fn set_answered(&self, asked: u64) -> io::Result<()> {
        self.write_word(offset_of!(Usage, answered) as u64, asked)
    }

    /// Asks for a first allowance, as the shim would. Returns whether the share has got one.
    pub fn ask_once(&self) -> io::Result<bool> {
        let header = self.header()?;
        if header.asked == 0 {
            self.write_word(offset_of!(Usage, asked) as u64, 1)?;
        }
        Ok(header.answered > 0)
    }
}
