//! Keeps the ledger on disk. Each claim has a file of its own, so a change costs the same however
//! many claims there are.
//!
//! Two drivers share the ledger during an upgrade. Each change happens under a file lock, and
//! leaves a new random token in the lock file. A driver that finds a token other than its own reads
//! the directory again.
//!
//! The lock is held while a file is synced, which can take seconds on a slow disk. So tasks that
//! only read use a [`LedgerSnapshot`], and never wait for the lock.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use fs_err as fs;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::{
    fcntl::{FcntlArg, fcntl},
    libc,
};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tranche_api::text::stable_hash;

use super::{accounting::PreparedClaims, record::PreparedClaim};
use crate::host::{files, paths::ClaimUid};

type Token = [u8; 8];
type ClaimsByUid = BTreeMap<ClaimUid, Arc<PreparedClaim>>;

pub struct Ledger {
    dir: PathBuf,
    /// The lock files are not beside the records, because unprepare has to work on a full disk.
    lock_dir: PathBuf,
    state: Mutex<State>,
    snapshot: watch::Sender<Option<ClaimsByUid>>,
}

#[derive(Default)]
struct State {
    /// The token of the lock file for which the other fields are up to date.
    token: Option<Token>,
    claims: PreparedClaims,
    damaged: BTreeMap<ClaimUid, String>,
}

/// The ledger, locked against other threads and other processes.
pub struct Locked<'a> {
    ledger: &'a Ledger,
    lock_file: File,
    state: MutexGuard<'a, State>,
}

/// The prepared claims as of the last time that this driver held the lock.
#[derive(Clone)]
pub struct LedgerSnapshot {
    dir: PathBuf,
    receiver: watch::Receiver<Option<ClaimsByUid>>,
}

impl LedgerSnapshot {
    /// Returns `None` if the ledger has never been read, which is not the same as an empty ledger.
    pub fn claims(&self) -> Option<Vec<Arc<PreparedClaim>>> {
        let claims = self.receiver.borrow();
        Some(claims.as_ref()?.values().cloned().collect())
    }

    /// Unlike the other methods, this may wait for the disk.
    pub fn why_unwritable(&self) -> Option<String> {
        // The directory is made for the first claim.
        let disk = self.dir.ancestors().find_map(|dir| statvfs(dir).ok())?;
        let has_no_inode = disk.files() > 0 && disk.files_free() == 0;
        let (state, fix) = if disk.flags().contains(FsFlags::ST_RDONLY) {
            ("read-only", "repair it, and mount it writable")
        } else if disk.blocks() > 0 && (disk.blocks_free() == 0 || has_no_inode) {
            ("full", "free some space on it")
        } else {
            return None;
        };
        Some(format!(
            "the disk of {} is {state}, so no new pod gets its GPU; {fix}",
            self.dir.display()
        ))
    }

    /// Completes at the first change after this call.
    pub(crate) fn next_change(&self) -> impl Future<Output = ()> + use<> {
        let mut receiver = self.receiver.clone();
        receiver.mark_unchanged();
        async move {
            if receiver.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }
}

impl Ledger {
    pub fn new(plugin_dir: &Path, lock_dir: &Path) -> Self {
        Self {
            dir: plugin_dir.join("ledger"),
            lock_dir: lock_dir.into(),
            state: Mutex::default(),
            snapshot: watch::Sender::default(),
        }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn snapshot(&self) -> LedgerSnapshot {
        LedgerSnapshot {
            dir: self.dir.clone(),
            receiver: self.snapshot.subscribe(),
        }
    }

    fn open_lock_file(&self, name: &str) -> io::Result<File> {
        let mut options = fs::OpenOptions::new();
        options.read(true).write(true).create(true).truncate(false);
        Ok(options.open(self.lock_dir.join(name))?.into())
    }

    /// Waits for the lock, and takes in what another driver has changed.
    pub fn lock(&self) -> io::Result<Locked<'_>> {
        let state = self.state.lock();
        let lock_file = self.open_lock_file("ledger.lock")?;
        lock_file.lock()?;
        let mut token = Token::default();
        lock_file.read_at(&mut token, 0)?;
        let mut locked = Locked {
            ledger: self,
            lock_file,
            state,
        };
        if locked.state.token != Some(token) {
            locked.load(token)?;
        }
        Ok(locked)
    }

    /// Keeps other threads and processes off one claim until the file is dropped. Take this before
    /// [`Self::lock`].
    pub fn lock_claim(&self, uid: &ClaimUid) -> io::Result<File> {
        let file = self.open_lock_file("claims.lock")?;
        // Each claim locks one byte of the same empty file, so no file has to be cleaned up.
        let own_byte = libc::flock {
            l_type: libc::F_WRLCK as i16,
            l_whence: 0,
            l_start: (stable_hash(uid.as_str()) >> 2) as i64,
            l_len: 1,
            l_pid: 0,
        };
        fcntl(&file, FcntlArg::F_OFD_SETLKW(&own_byte))?;
        Ok(file)
    }
}

impl Locked<'_> {
    pub fn claims(&self) -> &PreparedClaims {
        &self.state.claims
    }

    /// The files that cannot be read, each with the reason. Their claims are missing from the GPUs'
    /// totals, so their GPUs must take no new claim until the files are rebuilt.
    pub fn damaged(&self) -> &BTreeMap<ClaimUid, String> {
        &self.state.damaged
    }

    pub fn put(&mut self, claim: Arc<PreparedClaim>) -> io::Result<()> {
        let dir = &self.ledger.dir;
        self.change(&claim.uid, |path| {
            if !dir.exists() {
                fs::create_dir_all(dir)?;
                files::sync_parent(dir)?;
            }
            files::write_durably(path, &claim.encode())
        })?;
        self.state.claims.insert(claim.clone());
        self.ledger.snapshot.send_modify(|snapshot| {
            snapshot
                .get_or_insert_default()
                .insert(claim.uid.clone(), claim);
        });
        Ok(())
    }

    /// This is not synced to disk. A record that a crash brings back is found to be stale, and is
    /// removed again.
    pub fn remove(&mut self, uid: &ClaimUid) -> io::Result<()> {
        self.change(uid, files::remove)?;
        self.state.claims.remove(uid);
        self.ledger.snapshot.send_modify(|snapshot| {
            snapshot.get_or_insert_default().remove(uid);
        });
        Ok(())
    }

    fn change(
        &mut self,
        uid: &ClaimUid,
        change_file: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        // If anything below fails, the next lock reads the directory again.
        self.state.token = None;
        let token = fastrand::u64(1..).to_le_bytes();
        self.lock_file.write_all_at(&token, 0)?;
        let path = self.ledger.dir.join(uid.as_str());
        if self.state.damaged.contains_key(uid) {
            keep_damaged_file(&path)?;
        }
        change_file(&path)?;
        self.state.damaged.remove(uid);
        self.state.token = Some(token);
        Ok(())
    }

    fn load(&mut self, token: Token) -> io::Result<()> {
        let mut state = State {
            token: Some(token),
            ..State::default()
        };
        for name in files::names(&self.ledger.dir)? {
            let path = self.ledger.dir.join(&name);
            if name.ends_with(files::TEMPORARY_SUFFIX) {
                files::remove(&path)?;
            }
            let Some(uid) = ClaimUid::parse(&name) else {
                continue;
            };
            match read_record(&path, &uid) {
                Ok(claim) => state.claims.insert(Arc::new(claim)),
                Err(error) => {
                    state.damaged.insert(uid, error.to_string());
                }
            }
        }
        let claims = state
            .claims
            .entries()
            .map(|claim| (claim.uid.clone(), claim.clone()));
        self.ledger.snapshot.send_replace(Some(claims.collect()));
        *self.state = state;
        Ok(())
    }
}

fn read_record(path: &Path, uid: &ClaimUid) -> anyhow::Result<PreparedClaim> {
    let claim = PreparedClaim::parse(&fs::read(path)?)?;
    anyhow::ensure!(claim.uid == *uid, "it is another claim's");
    Ok(claim)
}

/// Gives a damaged file a second name, so that an operator can still look at it.
fn keep_damaged_file(path: &Path) -> io::Result<()> {
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs();
    match fs::hard_link(path, path.with_extension(format!("damaged-{now}"))) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}
