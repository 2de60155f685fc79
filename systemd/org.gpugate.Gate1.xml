<!DOCTYPE node PUBLIC "-//freedesktop//DTD D-BUS Object Introspection 1.0//EN"
  "http://www.freedesktop.org/standards/dbus/1.0/introspect.dtd">
<!-- docs/guide/dbus.md describes the options, the keys of the listings and the errors. -->
<node name="/org/gpugate/Gate1">
  <interface name="org.gpugate.Gate1">
    <method name="Grant">
      <arg name="user" type="s" direction="in"/>
      <arg name="gpus" type="as" direction="in"/>
      <arg name="seconds" type="t" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="id" type="t" direction="out"/>
    </method>
    <method name="Revoke">
      <arg name="id" type="t" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
    </method>
    <method name="Extend">
      <arg name="id" type="t" direction="in"/>
      <arg name="seconds" type="t" direction="in"/>
    </method>
    <method name="Reclaim">
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="signalled" type="t" direction="out"/>
    </method>
    <method name="GrantJson">
      <arg name="user" type="s" direction="in"/>
      <arg name="gpus" type="as" direction="in"/>
      <arg name="seconds" type="t" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="RevokeJson">
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="ExtendJson">
      <arg name="id" type="t" direction="in"/>
      <arg name="seconds" type="t" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="ReclaimJson">
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="Borrow">
      <arg name="gpus" type="as" direction="in"/>
      <arg name="seconds" type="t" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="Run">
      <arg name="gpus" type="as" direction="in"/>
      <arg name="seconds" type="t" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="Withdraw">
      <arg name="ticket" type="t" direction="in"/>
    </method>
    <method name="Release">
      <arg name="ids" type="at" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="ListWaiters">
      <arg name="waiters" type="aa{sv}" direction="out"/>
    </method>
    <method name="ListGrants">
      <arg name="grants" type="aa{sv}" direction="out"/>
    </method>
    <method name="ListJobs">
      <arg name="jobs" type="aa{sv}" direction="out"/>
    </method>
    <method name="ListGpus">
      <arg name="gpus" type="aa{sv}" direction="out"/>
    </method>
    <method name="StatusJson">
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="DenialsJson">
      <arg name="seconds" type="t" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="HistoryJson">
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="UsageJson">
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="Drain">
      <arg name="gpus" type="as" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <method name="Undrain">
      <arg name="gpus" type="as" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <signal name="GrantsChanged"/>
    <signal name="JobsChanged"/>
    <signal name="WaitersChanged"/>
  </interface>
</node>
