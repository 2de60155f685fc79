//! Asking the controller which jobs hold resources on this node.

use std::time::Duration;

use super::node::Allocation;
use super::site::Site;
use super::{allocation, hostlist};
use crate::error::{Error, Result};
use crate::policy::records::Account;

const STATES: &str = "--states=RUNNING,SUSPENDED,STOPPED,CONFIGURING,COMPLETING,SIGNALING,RESIZING";
/// Slurm's commands go on trying for minutes where the controller is down.
const SQUEUE_TIMEOUT: Duration = Duration::from_secs(30);

/// The controller, as one node sees it.
pub struct Queue<'a> {
    pub site: &'a Site,
    pub node_name: &'a str,
}

/// A line of `squeue`.
pub struct Row {
    pub id: String,
    /// Names one task of an array, or one part of a heterogeneous job, where `id` may show them
    /// all.
    own_id: String,
    pub uid: u32,
    /// It is starting its node or ending, so no step of it can start.
    pub is_in_transit: bool,
}

impl Queue<'_> {
    /// The jobs on this node, each with the columns in `format`.
    fn squeue(&self, filters: &[&str], format: &str) -> Result<Vec<String>> {
        let mut squeue = self
            .site
            .client("squeue")
            .timeout(SQUEUE_TIMEOUT)
            .args(["--all", "--noheader", STATES])
            .args(filters);
        // squeue would turn `localhost` into the host's name, which no node has.
        if self.node_name != "localhost" {
            squeue = squeue.args(["--nodelist", self.node_name]);
        }
        let printed = squeue
            .args(["--format", &format!("%N {format}")])
            .run()
            .map_err(|error| {
                error
                    .context("cannot ask Slurm for this node's jobs")
                    .fix("see whether slurmctld runs: `scontrol ping`")
            })?;
        let lines = printed.lines().filter_map(|line| line.split_once(' '));
        let here = lines.filter(|(nodes, _)| {
            self.node_name != "localhost" || hostlist::contains(nodes, self.node_name)
        });
        Ok(here.map(|(_, columns)| columns.to_owned()).collect())
    }

    /// The jobs on this node. No column may hold text that a user chose, since it could imitate a
    /// row.
    pub fn rows(&self) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        for line in self.squeue(&[], "%A %i %U %T")? {
            let unreadable = || {
                Error::failed(format!(
                    "cannot read squeue's line {}",
                    crate::text::quoted(&line)
                ))
            };
            let [id, own_id, uid, state] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                return Err(unreadable());
            };
            rows.push(Row {
                id: id.to_owned(),
                own_id: own_id.to_owned(),
                uid: uid.parse().map_err(|_| unreadable())?,
                is_in_transit: ["CONFIGURING", "COMPLETING"].contains(&state),
            });
        }
        Ok(rows)
    }

    /// The id and the name of each of a user's jobs here.
    pub fn jobs_of(&self, uid: u32) -> Result<Vec<(String, String)>> {
        let lines = self.squeue(&[&format!("--user={uid}")], "%A %j")?;
        Ok(lines
            .iter()
            .filter_map(|line| line.split_once(' '))
            .map(|(id, name)| (id.into(), name.into()))
            .collect())
    }

    /// The text of `scontrol --details show job` for this job alone.
    pub fn details(&self, id: &str) -> Result<String> {
        let details = self.show_job(id)?;
        if !details.contains("\nJobId=") {
            return Ok(details);
        }
        match self.rows()?.iter().find(|row| row.id == id) {
            Some(row) => self.show_job(&row.own_id),
            None => Ok(details),
        }
    }

    fn show_job(&self, id: &str) -> Result<String> {
        self.site
            .client("scontrol")
            .args(["--details", "show", "job", id])
            .run()
    }

    /// What a job was given, or `None` if it has ended since it was listed.
    pub fn allocation(&self, row: &Row, user: Account) -> Result<Option<Allocation>> {
        let read = self.show_job(&row.own_id).and_then(|details| {
            let (positions, sluid) = allocation::parse(&details, &row.id, self.node_name)?;
            Ok(Allocation {
                id: row.id.clone(),
                sluid: sluid.map(str::to_owned),
                user,
                positions,
            })
        });
        if read.is_err() && !self.is_still_running(&row.id)? {
            return Ok(None);
        }
        read.map(Some)
    }

    fn is_still_running(&self, id: &str) -> Result<bool> {
        let rows = self.rows()?;
        Ok(rows.iter().any(|row| row.id == id && !row.is_in_transit))
    }
}
