//! What the gate asks of the filter. Unit tests give it another.

use crate::error::Result;
use crate::filter::{Attached, Contents, Filter};
use crate::policy::cgroup::Pattern;
use crate::policy::rules::{CgroupRule, Rules};

/// [`Filter`] and [`crate::filter::Maps`] describe each of these.
pub trait Kernel: Send + Sync {
    fn load(&self) -> Result<()>;
    fn read(&self) -> Result<Contents>;
    fn write(&self, present: &Contents, rules: &Rules) -> Result<()>;
    fn write_defaults(&self, present: &Contents, rules: &Rules) -> Result<()>;
    fn insert_job_rules(&self, rules: &[CgroupRule]) -> Result<()>;
    fn remove_job_rules(&self, patterns: &[Pattern]) -> Result<()>;
    fn attached(&self) -> Attached;
    fn attach(&self) -> Result<()>;
    fn detach(&self) -> Result<()>;
}

/// It is found only when it is needed, so that reports work on a host that cannot run it.
pub struct HostsFilter;

impl Kernel for HostsFilter {
    fn load(&self) -> Result<()> {
        Filter::of_host()?.load()
    }

    fn read(&self) -> Result<Contents> {
        Filter::of_host()?.maps()?.read()
    }

    fn write(&self, present: &Contents, rules: &Rules) -> Result<()> {
        Filter::of_host()?.maps()?.write(present, rules)
    }

    fn write_defaults(&self, present: &Contents, rules: &Rules) -> Result<()> {
        Filter::of_host()?.maps()?.write_defaults(present, rules)
    }

    fn insert_job_rules(&self, rules: &[CgroupRule]) -> Result<()> {
        Filter::of_host()?.maps()?.insert_job_rules(rules)
    }

    fn remove_job_rules(&self, patterns: &[Pattern]) -> Result<()> {
        Filter::of_host()?.maps()?.remove_job_rules(patterns)
    }

    fn attached(&self) -> Attached {
        Filter::of_host().map_or(Attached::Nothing, |filter| filter.attached())
    }

    fn attach(&self) -> Result<()> {
        Filter::of_host()?.attach()
    }

    fn detach(&self) -> Result<()> {
        Filter::of_host()?.detach()
    }
}
