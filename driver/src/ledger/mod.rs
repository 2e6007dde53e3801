//! The node's durable record of prepared claims: one file for each, so a call costs the same
//! however many there are.
//!
//! Two drivers share it during an upgrade. Each change happens under a file lock and leaves a new
//! token in the lock file, and a driver that finds a token other than its own reads the directory
//! again.

mod book;
mod entry;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

pub use book::{Book, NoRoom};
pub use entry::{Access, Entry, Grant};
use nix::{
    fcntl::{FcntlArg, fcntl},
    libc,
};
use parking_lot::{Mutex, MutexGuard};
use tranche_api::text::stable_hash;

use crate::{files, paths::ClaimUid};

pub struct Ledger {
    dir: PathBuf,
    /// Not beside the entries: unprepare has to work on a full disk.
    lock_dir: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    token: Option<[u8; 8]>,
    book: Book,
    /// Files that cannot be read, and why.
    damaged: BTreeMap<ClaimUid, String>,
}

/// The ledger, locked against other threads and processes.
pub struct Locked<'a> {
    dir: &'a Path,
    lock: File,
    state: MutexGuard<'a, State>,
}

fn open_lock(path: &Path) -> io::Result<File> {
    files::at(
        path,
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path),
    )
}

impl Ledger {
    pub fn new(plugin_dir: &Path, lock_dir: &Path) -> Self {
        Self {
            dir: plugin_dir.join("ledger"),
            lock_dir: lock_dir.into(),
            state: Mutex::default(),
        }
    }

    pub fn lock(&self) -> io::Result<Locked<'_>> {
        let state = self.state.lock();
        let lock = open_lock(&self.lock_dir.join("ledger.lock"))?;
        lock.lock()?;
        let mut token = [0; 8];
        lock.read_at(&mut token, 0)?;
        let mut locked = Locked {
            dir: &self.dir,
            lock,
            state,
        };
        if locked.state.token != Some(token) {
            locked.load(token)?;
        }
        Ok(locked)
    }

    /// The entries, or none if the ledger cannot be read just now.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.lock()
            .map(|ledger| ledger.book().entries().cloned().collect())
            .unwrap_or_default()
    }

    /// Keeps other threads and processes off one claim until the file is dropped. Take it before
    /// [`Self::lock`].
    pub fn lock_claim(&self, uid: &ClaimUid) -> io::Result<File> {
        let file = open_lock(&self.lock_dir.join("claims.lock"))?;
        let l_start = (stable_hash(uid.as_str()) >> 2) as i64;
        let byte = libc::flock {
            l_type: libc::F_WRLCK as i16,
            l_whence: 0,
            l_start,
            l_len: 1,
            l_pid: 0,
        };
        fcntl(&file, FcntlArg::F_OFD_SETLKW(&byte))?;
        Ok(file)
    }
}

impl Locked<'_> {
    pub fn book(&self) -> &Book {
        &self.state.book
    }

    /// While there are any, the book is short of what is really in use.
    pub fn damaged(&self) -> &BTreeMap<ClaimUid, String> {
        &self.state.damaged
    }

    pub fn put(&mut self, entry: Arc<Entry>) -> io::Result<()> {
        self.change(&entry.uid, |dir, path| {
            if !dir.exists() {
                files::at(dir, fs::create_dir_all(dir))?;
                dir.parent().map_or(Ok(()), files::sync_dir)?;
            }
            files::write_durably(path, &entry.encode())
        })?;
        self.state.book.insert(entry);
        Ok(())
    }

    /// Not synced: an entry that a crash brings back is found stale and removed again.
    pub fn remove(&mut self, uid: &ClaimUid) -> io::Result<()> {
        self.change(uid, |_, path| files::remove(path))?;
        self.state.book.remove(uid);
        Ok(())
    }

    fn change(
        &mut self,
        uid: &ClaimUid,
        act: impl FnOnce(&Path, &Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let token = fastrand::u64(1..).to_le_bytes();
        // If anything below fails, the next lock reads the directory again.
        self.state.token = None;
        self.lock.write_all_at(&token, 0)?;
        let path = self.dir.join(uid.as_str());
        if self.state.damaged.contains_key(uid) {
            let now = SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_secs();
            files::at(
                &path,
                fs::hard_link(&path, self.dir.join(format!("{uid}.damaged-{now}"))),
            )
            .or_else(|error| {
                if error.kind() == io::ErrorKind::AlreadyExists {
                    Ok(())
                } else {
                    Err(error)
                }
            })?;
        }
        act(self.dir, &path)?;
        self.state.damaged.remove(uid);
        self.state.token = Some(token);
        Ok(())
    }

    fn load(&mut self, token: [u8; 8]) -> io::Result<()> {
        let mut state = State {
            token: Some(token),
            ..State::default()
        };
        for name in files::names(self.dir)? {
            let path = self.dir.join(&name);
            if name.ends_with(files::TEMPORARY) {
                files::remove(&path)?;
            }
            let Some(uid) = ClaimUid::parse(&name) else {
                continue;
            };
            match fs::read(path)
                .map_err(|error| error.to_string())
                .and_then(|file| Entry::decode(&file))
            {
                Ok(entry) if entry.uid == uid => state.book.insert(Arc::new(entry)),
                Ok(_) => drop(state.damaged.insert(uid, "it is another claim's".into())),
                Err(why) => drop(state.damaged.insert(uid, why)),
            }
        }
        *self.state = state;
        Ok(())
    }
}
