//! This file says how far a pod's preemption has come. Among pods of one priority, the one that is
//! furthest gets room and budget first, so that nobody has been evicted in vain.

use tranche_api::kept_room::{KeptRoom, PodReference};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    HasEvicted,
    HasRoomKept,
    NotStarted,
}

impl Stage {
    /// `is_untouched` tells whether a victim is still there, and does not end.
    pub fn of(room: Option<&KeptRoom>, is_untouched: impl Fn(&PodReference) -> bool) -> Self {
        let Some(room) = room else {
            return Self::NotStarted;
        };
        let own = room
            .victims
            .iter()
            .filter(|victim| room.is_own_victim(&victim.uid));
        match own.filter(|victim| is_untouched(victim)).count() < room.own_victims.len() {
            true => Self::HasEvicted,
            false => Self::HasRoomKept,
        }
    }
}
