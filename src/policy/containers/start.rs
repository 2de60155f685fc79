//! Binding a container to whoever starts it.

use super::{Binding, Container, id_around};
use crate::error::{Error, Kind, Result};
use crate::policy::cgroup::Pattern;
use crate::policy::event::What;
use crate::policy::inventory::GpuUnit;
use crate::policy::records::Account;
use crate::policy::rules::{Rules, Source};
use crate::policy::select::GpuList;
use crate::policy::verdict::Opener;
use crate::policy::world::World;
use crate::text::{self, printable};

pub const MAX_CONTAINERS: usize = 10_000;

/// The process that asks Docker, as the kernel describes it.
#[derive(Clone, Debug)]
pub struct Caller {
    pub opener: Opener,
    /// Under sudo, this is who has logged in.
    pub user: Account,
}

#[derive(Clone, Debug)]
pub struct Start {
    pub id: String,
    pub name: String,
    pub cgroup: Pattern,
    /// Absent if the container asks for no GPU, and empty if it names none.
    pub wanted: Option<Vec<String>>,
    pub caller: Caller,
}

/// Fails with [`Kind::NotAuthorized`] if the container asks for GPUs that it would not get.
pub fn bind(world: &mut World, start: &Start) -> Result<Vec<What>> {
    let by_id = &world.containers.by_id;
    if by_id.len() >= MAX_CONTAINERS && !by_id.contains_key(&start.id) {
        let message = format!("this host has {MAX_CONTAINERS} containers already");
        return Err(Error::new(Kind::LimitExceeded, message).fix("remove some"));
    }
    let as_before = by_id.get(&start.id).map(|known| known.binding.clone());
    let binding = binding_for(&start.caller, world).or(as_before);
    let container = Container {
        id: start.id.clone(),
        name: start.name.clone(),
        cgroup: start.cgroup.clone(),
        binding: binding.unwrap_or(Binding::Unchanged),
    };
    let by_id = &mut world.containers.by_id;
    by_id.insert(start.id.clone(), container.clone());
    if !world.follows_containers() {
        return Ok(Vec::new());
    }
    let given = gpus_of(&container, world);
    if let Some(wanted) = &start.wanted
        && !world.is_open_to_all()
    {
        check_wish(wanted, &given, &container, world)?;
    }
    if let Some(owner) = container.owner()
        && !given.is_empty()
    {
        return Ok(vec![What::ContainerStart {
            container: container.name.clone(),
            user: owner.clone(),
        }]);
    }
    Ok(Vec::new())
}

/// Whether the filter would choose among the GPUs of a new container that this caller started.
pub fn confines(caller: &Caller, world: &World) -> bool {
    world.follows_containers() && !world.is_open_to_all() && binding_for(caller, world).is_some()
}

/// `None` for root and services, which start containers on behalf of whoever started them before.
fn binding_for(caller: &Caller, world: &World) -> Option<Binding> {
    let Caller { opener, user } = caller;
    if id_around(&opener.cgroup).is_some() {
        let Some(outer) = world.containers.around(&opener.cgroup) else {
            let nobody = Binding::Nobody { owner: None };
            return world.follows_containers().then_some(nobody);
        };
        if world.config.rules_naming(&outer.name).next().is_some() {
            let name = outer.name.clone();
            return Some(Binding::Container { name });
        }
        return match &outer.binding {
            Binding::Unchanged => None,
            binding => Some(binding.clone()),
        };
    }
    if let Some(job) = world.job_around(opener) {
        return Some(Binding::Job {
            job: job.key.clone(),
            user: job.user.clone(),
            boot_id: world.now.boot_id.clone(),
        });
    }
    if let Some(rule) = Rules::of(world).cgroup_rule(&opener.cgroup) {
        return match rule.source {
            Source::Access(_) => Some(Binding::Service {
                cgroup: opener.cgroup.clone(),
            }),
            // The scheduler itself, which starts a Docker job.
            _ if opener.uid == 0 || rule.exempt_uid == Some(opener.uid) => None,
            _ => Some(Binding::Nobody {
                owner: Some(user.clone()),
            }),
        };
    }
    if world.system_users().contains(user.uid) {
        return None;
    }
    Some(Binding::User { user: user.clone() })
}

/// Those that root in the container may open now.
pub fn gpus_of(container: &Container, world: &World) -> Vec<GpuUnit> {
    let rules = Rules::of(world);
    let root = Opener {
        cgroup: container.cgroup.to_string(),
        ..Opener::default()
    };
    let now = world.now.since_boot;
    let units = world.inventory.units();
    units
        .filter(|&unit| {
            rules
                .decide_unit(&root, unit, &world.inventory, now)
                .allowed
        })
        .collect()
}

fn check_wish(
    wanted: &[String],
    given: &[GpuUnit],
    container: &Container,
    world: &World,
) -> Result<()> {
    let name = printable(&container.name);
    if given.is_empty() && !world.inventory.gpus.is_empty() {
        let mut message = format!("container {name} asks for a GPU, and you have none here");
        if let Some(rule) = container.ceiling(&world.config) {
            let line = rule.line;
            message += &format!(" that the rule at line {line} of the config lets containers have");
        }
        return Err(Error::new(Kind::NotAuthorized, message));
    }
    // A name that we do not know is left for Docker to judge.
    let lists = wanted.iter().filter(|name| *name != "all");
    let lists = lists.filter_map(|name| GpuList::parse(name).ok());
    let mut missing: Vec<GpuUnit> = lists
        .flat_map(|list| list.resolve_present(&world.inventory))
        .collect();
    missing.retain(|unit| !given.contains(unit));
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!(
        "container {name} asks for {} of this host, and you have {}",
        text::gpus(missing),
        text::gpus(given)
    );
    let fix = "create it again with `--gpus all`, which gives it just yours";
    Err(Error::new(Kind::NotAuthorized, message).fix(fix))
}
