//! Saving a sandbox's memory, so that another porter can go on from it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use pinfold_core::{Context, Error, ErrorKind, Result};
use pinfold_native_plan::Saving;
use pinfold_tunnel::FIRST_OPENED;
use pinfold_tunnel::message::{Inward, Obstacle, Outward};

use super::{Porter, now};
use crate::init::jail::place;

const FAILURE: &str = "cannot save the sandbox's memory";
/// A little more than `TIME_WAIT` lasts.
const CLOSING: Duration = Duration::from_secs(65);
const BETWEEN_SURVEYS: Duration = Duration::from_millis(200);

impl Porter {
    /// Returns the directory, which may be there after an error too.
    pub(super) fn save(&mut self, saving: &Saving) -> (PathBuf, Result<()>) {
        let dir = Path::new(place::WORK).join(&saving.name);
        let mut save = || -> Result<()> {
            // The client, and the next sandbox's porter, may be other users. Nobody else can get here.
            fs::create_dir(&dir)
                .and_then(|()| fs::set_permissions(&dir, Permissions::from_mode(0o777)))
                .context(FAILURE)?;
            self.clear_the_way()?;
            self.monitor.prepare_save(&dir).context(FAILURE)?;
            self.fall_silent()?;
            self.shares.save(&dir).context(FAILURE)?;
            self.monitor.save(&dir, saving.with_disk)
        };
        let saved = save();
        self.tunnel.hush(None);
        self.tunnel.tell(&Inward::Wake(now()));
        let saved = saved.and_then(|()| finish(&dir, saving.durable).context(FAILURE));
        (dir, saved)
    }

    /// Refuses memory that the monitor could not bring back, unless waiting mends that.
    fn clear_the_way(&mut self) -> Result<()> {
        if !self.monitor.needs_survey() {
            return Ok(());
        }
        let mut found = self.survey()?;
        let Some(upgrade) = found.as_ref().and_then(|_| self.monitor.upgrade()) else {
            return Ok(());
        };
        let deadline = Instant::now() + CLOSING;
        while found == Some(Obstacle::Closing) && Instant::now() < deadline {
            if self.work(Some(Instant::now() + BETWEEN_SURVEYS)).context(FAILURE)?.is_some() {
                return Err(interrupted());
            }
            found = self.survey()?;
        }
        let obstacle = match found {
            None => return Ok(()),
            Some(Obstacle::Held(words)) => words,
            Some(Obstacle::Closing) => "a connection to the outside is still closing".into(),
        };
        Err(Error::new(ErrorKind::Unsupported, FAILURE)
            .with_cause(format!("{obstacle}, and this release of gVisor cannot restore that"))
            .with_hint(format!("fork or snapshot with `--files-only`, or {upgrade}")))
    }

    fn survey(&mut self) -> Result<Option<Obstacle>> {
        self.tunnel.tell(&Inward::Survey);
        match self.work(Some(Instant::now() + self.patience)).context(FAILURE)? {
            Some(Outward::Surveyed(found)) => Ok(found),
            _ => Err(interrupted()),
        }
    }

    /// Returns once the stream is empty in both directions, and every file request has its answer.
    fn fall_silent(&mut self) -> Result<()> {
        let deadline = Instant::now() + self.patience;
        self.tunnel.hush(Some(FIRST_OPENED));
        // The first answer follows the tenant's last request, and the second our last reply.
        self.tunnel.tell(&Inward::Hush);
        self.await_step(deadline)?;
        while !self.tunnel.has_sent_all() {
            if Instant::now() > deadline {
                return Err(io::Error::from(io::ErrorKind::TimedOut)).context(FAILURE);
            }
            self.work(Some(Instant::now() + Duration::from_micros(200))).context(FAILURE)?;
        }
        self.tunnel.hush(Some(0));
        self.tunnel.tell(&Inward::Hush);
        self.await_step(deadline)
    }
}

fn interrupted() -> Error {
    Error::new(ErrorKind::Unavailable, FAILURE).with_cause("the sandbox has stopped answering")
}

fn finish(dir: &Path, durable: bool) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            let file = File::open(entry.path())?;
            file.set_permissions(Permissions::from_mode(0o644))?;
            if durable {
                file.sync_all()?;
            }
        }
    }
    if durable { File::open(dir)?.sync_all() } else { Ok(()) }
}
